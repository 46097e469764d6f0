"""Write the search benchmark's simulated landscapes: python -m benchmarks.gpu.landscapes"""

import json
import math
import random
from dataclasses import asdict

from benchmarks.gpu.scenarios import SCENARIOS, bench_for
from benchmarks.gpu.virtual import RESTART_SECONDS, simulated
from benchmarks.search.landscape import FOLDER, distinct
from tuner.core import config as configs
from tuner.core.outcome import Status
from tuner.measure.drift import DriftMeter
from tuner.study.records import dump

REPEATED = 20  # the fastest, which are visited again
PASSES = 4
DRIFT_POSITIONS = 64
# Smaller than the default space, since every configuration gets a line.
_COMMON = {"num_ctx": "auto", "num_gpu": "auto", "num_batch": [None, 256, 2048]}
_CACHE = {"flash_attention": [None, False], "kv_cache_type": [None, "q8_0", "q4_0"]}
_CARDS = {"gpus": "auto", "split_mode": "auto", "tensor_split": "auto"}
SPECS = {
    "8gb-context": _COMMON | _CACHE,
    "24gb": _COMMON | _CACHE,
    "pair": _COMMON | _CARDS | {"kv_cache_type": [None, "q8_0"]},
    "4xh100": _COMMON | _CACHE,
    "8xh100": _COMMON | _CARDS | {"speculation": [None, "ngram-mod"]},
}


def lines(name: str) -> list[dict]:
    scenario = SCENARIOS[name]
    with simulated(scenario) as world, bench_for(world, SPECS[name]) as (bench, space):
        found = [
            {
                "model": scenario.model,
                "ollama": scenario.version,
                "machine": f"simulated: {scenario.machine}",
                "cores": bench.rig.server.ollama.machine.cores,
                "layers": space.sizing.shape.layers + 1,
                "job": asdict(bench.job),
                "space": dump(space),
                "build_seconds": {},
            }
        ]
        todo, meter = distinct(space), DriftMeter(bench.rig, space.baseline, bench.job)
        kinds = [configs.lossy_changes(config, space.baseline) for config in todo]
        for lossy in {configs.key(kind): kind for kind in [{}, *kinds]}.values():
            started = world.now
            drift = meter.measure(space.complete(lossy), DRIFT_POSITIONS)
            found.append({"drift_of": lossy, **asdict(drift), "seconds": world.now - started})
        for number in range(PASSES):
            seconds = {}
            for config in random.Random(number).sample(todo, len(todo)):
                outcome = bench(config)
                line = {
                    "pass": number,
                    "changes": configs.changes(config, space.baseline),
                    "status": outcome.status,
                    "load": outcome.load_seconds or found[-1].get("load"),
                    "restart": RESTART_SECONDS,
                }
                if outcome.status is Status.MEASURED:
                    timing = outcome.sample.timings[0]
                    line |= {
                        "prompt": timing.first_token_seconds,
                        "token": timing.seconds_per_token,
                    }
                found.append(line)
                seconds[configs.key(config)] = outcome.seconds or math.inf
            todo = sorted(todo, key=lambda config: seconds[configs.key(config)])[:REPEATED]
            todo += [] if space.baseline in todo else [space.baseline]
    return json.loads(json.dumps(found), parse_float=lambda number: round(float(number), 5))


def main() -> None:
    for name in SPECS:
        written = [json.dumps(line, separators=(",", ":")) + "\n" for line in lines(name)]
        (FOLDER / f"simulated-{SCENARIOS[name].machine}.jsonl").write_text("".join(written))
        print(f"{name}: {len(written)} lines")


if __name__ == "__main__":
    main()
