"""A whole run without a budget: what it costs, what it finds, and whether its last word holds."""

from dataclasses import dataclass

from benchmarks.search.race import read
from benchmarks.search.replay import Replay, Tuner
from tuner.core.decision import Verdict


@dataclass(frozen=True)
class Run:
    calls: float  # its time, in calls of the baseline
    trials: int
    verdict: Verdict
    regret: float  # how much slower than the best its winner is
    gain_left: float | None  # as it claims


def run(name: str, seed: int) -> Run:
    landscape = read(name)
    tuner = Tuner(replay := Replay(landscape, seed), has_budget=False)
    tuner.search.run(None, seed=seed)
    decision = tuner.conclude(seed)
    study = tuner.study
    winner = landscape.seconds(study.trial(decision.winner).config)
    return Run(
        calls=replay.now / landscape.seconds(study.space.baseline),
        trials=study.searched,
        verdict=decision.verdict,
        regret=winner / landscape.seconds(landscape.best()) - 1,
        gain_left=decision.gain_left,
    )
