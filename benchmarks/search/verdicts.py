"""How often the verdict is right, where the true gain is known and the noise is real."""

from dataclasses import dataclass, replace

from benchmarks.search.race import read
from benchmarks.search.replay import Replay, Tuner
from tuner.core.decision import Verdict

TRIALS = 12
# The gain from changing a knob, and the size to which the noise is scaled, if it is.
TRUTHS = {
    "no gain": ({}, None),
    "10% gain": ({"flash_attention": 1.1}, None),
    "10% gain, noise scaled to 6%": ({"flash_attention": 1.1}, 0.06),
}


@dataclass(frozen=True)
class Claim:
    faster: bool
    covers: bool
    rounds: int


def claim(name: str, truth: str, seed: int) -> Claim:
    gains, size = TRUTHS[truth]
    landscape = read(name).flattened(gains)
    if size:
        scale = size / landscape.noise_size
        landscape = replace(landscape, noise=[(a * scale, b * scale) for a, b in landscape.noise])
    tuner = Tuner(Replay(landscape, seed))
    tuner.search.run(TRIALS, seed=seed)
    tuner.decide(seed)
    study = tuner.study
    decision = study.decision
    winner = study.trial(decision.winner).config
    ratio = landscape.seconds(study.space.baseline) / landscape.seconds(winner)
    faster = decision.verdict is Verdict.FASTER
    covers = faster and decision.speedup.low <= ratio <= decision.speedup.high
    return Claim(faster, covers, len(decision.rounds))
