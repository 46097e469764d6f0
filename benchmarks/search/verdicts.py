"""How often the verdict is right, where the true gain is known and the noise is real."""

import math
from dataclasses import dataclass, replace

from benchmarks.search.race import read
from benchmarks.search.replay import Replay, Tuner
from tuner.core.deadline import OutOfTime
from tuner.core.decision import Verdict

TRIALS, TRIALS_IN_A_TIMEOUT = 12, 50


@dataclass(frozen=True)
class Truth:
    gain: float = 1.0  # from changing one knob
    noise: float | None = None  # the size to which the noise is scaled
    seconds: float | None = None  # --timeout
    has_budget: bool = True


TRUTHS = {
    "no gain": Truth(),
    "10% gain": Truth(1.1),
    "10% gain, noise scaled to 6%": Truth(1.1, noise=0.06),
    "no gain, in 4 min": Truth(seconds=240),
    "30% gain, in 4 min": Truth(1.3, seconds=240),
    "no gain, no budget": Truth(has_budget=False),
    "30% gain, no budget": Truth(1.3, has_budget=False),
    "3× gain, no budget": Truth(3, has_budget=False),
}


@dataclass(frozen=True)
class Claim:
    faster: bool
    covers: bool
    rounds: int


def claim(name: str, truth: Truth, seed: int) -> Claim:
    landscape = read(name).flattened({"flash_attention": truth.gain})
    if truth.noise:
        scale = truth.noise / landscape.noise_size
        landscape = replace(landscape, noise=[(a * scale, b * scale) for a, b in landscape.noise])
    tuner = Tuner(Replay(landscape, seed), seconds=truth.seconds, has_budget=truth.has_budget)
    trials = TRIALS_IN_A_TIMEOUT if truth.seconds else TRIALS
    tuner.search.run(trials if truth.has_budget else None, seed=seed)
    try:
        decision = tuner.conclude(seed)
    except OutOfTime:
        return Claim(False, False, 0)
    study = tuner.study
    winner = study.trial(decision.winner).config
    ratio = landscape.seconds(study.space.baseline) / landscape.seconds(winner)
    faster = decision.verdict is Verdict.FASTER
    covers = faster and decision.speedup.low <= ratio <= (decision.speedup.high or math.inf)
    return Claim(faster, covers, len(decision.rounds))
