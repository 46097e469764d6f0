"""How often the verdict is right, where the true gain is known and the noise is real."""

import math
from dataclasses import dataclass, replace

from optuna.storages import InMemoryStorage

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
    reruns: int = 0  # The same command follows each `unconfirmed`, up to this many times.


TRUTHS = {
    "no gain": Truth(),
    "no gain, 4% noise": Truth(noise=0.04),
    "no gain, 12 trials": Truth(trials=12),
    "no gain, in 4 min": Truth(seconds=240),
    "no gain, 3 reruns": Truth(noise=0.1, reruns=3),
    "15% gain, 3 reruns": Truth(1.15, noise=0.1, reruns=3),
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
    replay, storage, own = Replay(landscape, seed), InMemoryStorage(), landscape.seconds(baseline)
    for _ in range(1 + truth.reruns):
        tuner = Tuner(replay, seconds=truth.seconds, storage=storage)
        if (decision := tuner.run(truth.trials)).verdict is not Verdict.UNCONFIRMED:
            break
    speedup, covers = decision.speedup, None
    if decision.winner and speedup.low:
        ratio = own / landscape.seconds(tuner.study.trial(decision.winner).config)
        covers = speedup.low <= ratio <= (speedup.high or math.inf)
    return Claim(decision.verdict, covers, len(tuner.study.rounds), replay.now / own)
