"""Write the search benchmark's simulated landscapes: python -m benchmarks.gpu.landscapes"""

import json
import math
import random
from dataclasses import asdict, astuple

from benchmarks.gpu.scenarios import SCENARIOS, trial_runner_for
from benchmarks.gpu.virtual import RESTART_SECONDS, simulated
from benchmarks.search.landscape import FOLDER, distinct
from tests.standin.ollama import NOISE
from tuner.core.outcome import Outcome, Status
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.quality.drift import DriftMeter
from tuner.storage.schema import dump

NOISY_PAIRS = 30
DRIFT_POSITIONS = 64
# Smaller than the default space, since every configuration gets a line.
_COMMON = {"num_ctx": "auto", "num_gpu": "auto", "num_batch": [None, 256, 2048]}
_CACHE = {"flash_attention": [None, False], "kv_cache_type": [None, "q8_0", "q4_0"]}
_CARDS = {
    "gpus": "auto",
    "sched_spread": [None, True],
    "split_mode": "auto",
    "tensor_split": "auto",
}
SPECS = {
    "8gb-context": _COMMON | _CACHE,
    "24gb": _COMMON | _CACHE,
    "pair": _COMMON | _CARDS,
    "4xh100": _COMMON | _CACHE,
    "8xh100": _COMMON | _CARDS | {"num_batch": [None, 512], "speculation": [None, "ngram-mod"]},
}


def visit(outcome: Outcome, changes: Config, usual_load: float) -> dict:
    line = {
        "pass": 0,
        "changes": changes,
        "status": outcome.status,
        "load": outcome.load_seconds or usual_load,
        "restart": RESTART_SECONDS,
        "placed": outcome.effective.get("num_gpu"),
        "shares": [[share.id[:12], "", *astuple(share)[2:]] for share in outcome.memory.shares],
    }
    if outcome.status is Status.MEASURED:
        timing = outcome.sample.timings[0]
        line |= {"prompt": timing.first_token_seconds, "token": timing.seconds_per_token}
    return line


def lines(name: str) -> list[dict]:
    scenario = SCENARIOS[name]
    with (
        simulated(scenario) as world,
        trial_runner_for(world, SPECS[name]) as (trial_runner, space),
    ):
        found = [
            {
                "model": scenario.model,
                "ollama": scenario.version,
                "machine": f"simulated: {scenario.machine}",
                "cores": trial_runner.server.process.ollama.machine.cores,
                "layers": space.sizing.shape.layers + 1,
                "job": asdict(trial_runner.profile),
                "space": dump(space),
                "build_seconds": {},
            }
        ]
        todo, meter = (
            distinct(space),
            DriftMeter(trial_runner.server, space.baseline, trial_runner.profile),
        )
        kinds = [configs.lossy_changes(config, space.baseline) for config in todo]
        for lossy in {configs.key(kind): kind for kind in [{}, *kinds]}.values():
            started = world.now
            drift = meter.measure(space.complete(lossy), DRIFT_POSITIONS)
            found.append({"drift_of": lossy, **asdict(drift), "seconds": world.now - started})
        world.noise, usual_load = 0, trial_runner(space.baseline).load_seconds
        for config in todo:
            found.append(
                visit(trial_runner(config), configs.changes(config, space.baseline), usual_load)
            )
        # The noise comes from repeats. Each is paired with its mirror image, so means stay true.
        own, draws = next(line for line in found if line.get("changes") == {}), random.Random(0)
        for number in range(NOISY_PAIRS):
            luck = {part: draws.gauss(0, NOISE) for part in ("prompt", "token")}
            for sign in (1, -1):
                times = {part: own[part] * math.exp(sign * luck[part]) for part in luck}
                found.append(own | times | {"pass": 1 + number, "shares": []})
        repeats = found[-2 * NOISY_PAIRS :]
        found[-2 * NOISY_PAIRS :] = draws.sample(repeats, len(repeats))
    return json.loads(json.dumps(found), parse_float=lambda number: round(float(number), 5))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name in SPECS:
        written = [json.dumps(line, separators=(",", ":")) + "\n" for line in lines(name)]
        (FOLDER / f"simulated-{SCENARIOS[name].machine}.jsonl").write_text("".join(written))
        print(f"{name}: {len(written)} lines")


if __name__ == "__main__":
    main()
