"""How often the verdict is right, where the true gain is known and the noise is real."""

from dataclasses import dataclass

from benchmarks.search.race import read
from benchmarks.search.replay import Replay, Tuner
from tuner.core.decision import Verdict

TRIALS = 15
TRUTHS = {
    "no gain": {},
    "10% from one knob": {"flash_attention": 1.1},
    "10% from two knobs": {"flash_attention": 1.1**0.5, "num_batch": 1.1**0.5},
}


@dataclass(frozen=True)
class Claim:
    faster: bool
    covers: bool
    rounds: int


def claim(name: str, truth: str, seed: int) -> Claim:
    landscape = read(name).flattened(TRUTHS[truth])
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
