"""Whole studies on the simulated machines: python -m benchmarks.gpu.fitting [SCENARIO...]

Counts the trials that run out of memory, and checks after every trial that the search hasn't
ruled out the true best, which is found by asking the stand-in about every configuration.
"""

import math
from dataclasses import dataclass
from unittest.mock import patch

import click

from benchmarks.gpu.scenarios import SCENARIOS, trial_runner_for
from benchmarks.gpu.virtual import World, simulated
from benchmarks.search.landscape import distinct
from tests.standin.models import MODELS
from tests.standin.ollama import CACHE_DRIFT, WEIGHT_DRIFT, Ollama
from tests.standin.runner import LoadFailed, Runner
from tuner import tune
from tuner.core.outcome import Status
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.search.candidate_pool import CandidatePool
from tuner.space.spec import load_spec
from tuner.study.evidence import DEFAULT_MAX_DRIFT


@dataclass(frozen=True)
class Score:
    configurations: int
    trials: int
    out_of_memory: int
    no_headroom: int
    best_ruled_out: bool
    baseline_seconds: float
    best_seconds: float
    winner_seconds: float
    changes: Config


def true_seconds(world: World, config: Config, prompt_tokens: int) -> float:
    """Without noise. Infinite for what fails, or changes the answers too much."""
    scenario, quantization = world.scenario, str(config["quantization"])
    variables = scenario.settings | configs.server_variables(config) | {"OLLAMA_MODELS": ""}
    ollama = Ollama(scenario.machine, scenario.version, variables, lambda text: None)
    options = {"num_ctx": ollama.context} | configs.request_options(config)
    model = MODELS[scenario.model]
    runner = Runner(
        ollama.machine, ollama.devices(), model, quantization, options, variables, ollama.new
    )
    drift = WEIGHT_DRIFT[quantization] - WEIGHT_DRIFT[scenario.quantizations[0]]
    try:
        runner.check()
    except LoadFailed:
        return math.inf
    if drift + CACHE_DRIFT[runner.cache_type] > DEFAULT_MAX_DRIFT:
        return math.inf
    token = runner.token_seconds(prompt_tokens + scenario.answer_tokens / 2)[0] / runner.drafting()
    return runner.prompt_seconds(prompt_tokens, prompt_tokens)[0] + token * scenario.answer_tokens


def score(name: str, trials: int = 50, seed: int = 0, space_name: str = "default") -> Score:
    scenario, ruled_out = SCENARIOS[name], []
    with simulated(scenario, seed) as world:
        with trial_runner_for(world, load_spec(space_name)) as (trial_runner, space):

            def seconds(config: Config) -> float:
                return true_seconds(world, config, trial_runner.profile.prompt_tokens[0])

            ranked = sorted(distinct(space), key=seconds)
            best = next(
                config for config in ranked if trial_runner(config, whole_answer=True).sample
            )

        class Watched(CandidatePool):
            def _update(self, running) -> None:
                super()._update(running)
                ruled_out.append(space.identity(best) not in self._tried and not self.holds(best))

        with patch("tuner.search.search.CandidatePool", Watched):
            result = tune(
                model=scenario.model,
                prompt=scenario.prompt,
                answer_tokens=scenario.answer_tokens,
                space=space_name,
                min_context=trial_runner.profile.context_floor,  # The best may have any context.
                trials=trials,
                seed=seed,
                pull=False,
                storage=world.folder / "studies.db",
                out=world.folder / "out",
            )
        outcomes = [trial.outcome for trial in result.trials]
        winner = space.baseline | result.winner.config
        return Score(
            len(ranked),
            len(outcomes),
            outcomes.count(Status.OUT_OF_MEMORY),
            outcomes.count(Status.NO_HEADROOM),
            any(ruled_out),
            *map(seconds, (space.baseline, best, winner)),
            configs.changes(winner, space.baseline),
        )


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--seeds", type=int, default=1)
def main(names: tuple[str, ...], seeds: int) -> None:
    print("Simulated seconds a call.")
    print("scenario     space trials  OOM tight  best      yours    best  winner")
    scores = []
    for name in names or SCENARIOS:
        for seed in range(seeds):
            scores.append(s := score(name, seed=seed))
            print(
                f"{name:12} {s.configurations:5} {s.trials:6} {s.out_of_memory:4} "
                f"{s.no_headroom:5}  "
                f"{'SKIPPED' if s.best_ruled_out else 'kept':7} {s.baseline_seconds:7.1f} "
                f"{s.best_seconds:7.1f} {s.winner_seconds:7.1f}  {configs.describe(s.changes)}",
                flush=True,
            )
    failed, trials = sum(s.out_of_memory for s in scores), sum(s.trials for s in scores)
    print(f"{failed} of {trials} trials ran out of memory.")


if __name__ == "__main__":
    main()
