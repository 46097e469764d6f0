"""A whole run without a budget: what it costs, what it finds, and whether its last word holds."""

from dataclasses import dataclass

from benchmarks.search.race import Source, read
from benchmarks.search.replay import Replay, Tuner
from tuner.core.decision import Verdict


@dataclass(frozen=True)
class Run:
    calls: float  # its time, in calls of the baseline
    trials: int
    verdict: Verdict
    regret: float  # how much slower than the best its winner is
    gain_left: float | None  # as it claims


def run(source: Source, seed: int) -> Run:
    landscape = read(source)
    tuner = Tuner(replay := Replay(landscape, seed))
    decision, study = tuner.run(), tuner.study
    # Without a proven gain, the user keeps their own settings.
    winner = study.trial(decision.winner if decision.verdict.has_winner else 0).config
    return Run(
        calls=replay.now / landscape.seconds(study.space.baseline),
        trials=len(study.trials),
        verdict=decision.verdict,
        regret=landscape.seconds(winner) / landscape.seconds(landscape.best()) - 1,
        gain_left=decision.gain_left,
    )
