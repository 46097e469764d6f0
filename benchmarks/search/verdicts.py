"""How often the verdict is right, where the true gain is known and the noise is real."""

import math
from dataclasses import dataclass, replace

from benchmarks.search.race import read
from benchmarks.search.replay import Replay, Tuner
from tuner.core.decision import Verdict


@dataclass(frozen=True)
class Truth:
    gain: float = 1.0  # from changing one knob
    trials: int | None = None
    seconds: float | None = None  # --timeout
    call: float | None = None  # The baseline's call is made to take this many seconds.
    noise: float | None = None  # The noise is scaled to this size.


TRUTHS = {
    "no gain": Truth(),
    "no gain, 4% noise": Truth(noise=0.04),
    "no gain, 12 trials": Truth(trials=12),
    "no gain, in 4 min": Truth(seconds=240),
    "15% gain": Truth(1.15),
    "15% gain, 4% noise": Truth(1.15, noise=0.04),
    "15% gain, 12 trials": Truth(1.15, trials=12),
    "15% gain, calls of 200 s": Truth(1.15, call=200),
    "30% gain": Truth(1.3),
    "3× gain": Truth(3),
}


@dataclass(frozen=True)
class Claim:
    verdict: Verdict
    covers: bool | None  # It is None where no interval was given.
    rounds: int
    calls: float


def claim(name: str, truth: Truth, seed: int) -> Claim:
    landscape = read(name).flattened({"flash_attention": truth.gain})
    baseline = landscape.record.space.baseline
    if truth.noise:
        scale = truth.noise / landscape.noise_size
        landscape = replace(landscape, noise=[(a * scale, b * scale) for a, b in landscape.noise])
    if truth.call:
        landscape = landscape.slowed(truth.call / landscape.seconds(baseline))
    tuner = Tuner(replay := Replay(landscape, seed), seconds=truth.seconds)
    decision, own = tuner.run(truth.trials), landscape.seconds(baseline)
    speedup, covers = decision.speedup, None
    if decision.winner and speedup.low:
        ratio = own / landscape.seconds(tuner.study.trial(decision.winner).config)
        covers = speedup.low <= ratio <= (speedup.high or math.inf)
    return Claim(decision.verdict, covers, len(tuner.study.rounds), replay.now / own)
