"""Ratios of paired times, on the log scale."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from tuner.core.decision import Speedup

SMALLEST_GAIN = 1.02

# The rounds after which the interval is looked at, each with Student's t for its part of the 5%
# error: 1% for the last, 0.75% for the second and third, and 0.5% for the others. As the parts
# sum to 5%, the interval holds wherever one stops.
LOOKS = {3: 14.089, 5: 4.998, 8: 3.716, 14: 3.372, 24: 3.104, 40: 2.976, 70: 2.9, 120: 2.618}
# Where time runs out after one of these, a last look has all the error that later ones would have.
_AFTER_LOOK = {3: 4.554, 5: 3.065, 8: 2.715, 14: 2.533, 24: 2.5, 40: 2.545, 70: 2.649}
# Student's t for one look at 95%, by the number of rounds.
_ONE_LOOK = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
ENOUGH_ROUNDS = 8
NARROW = 1.1
WORTH_MORE_ROUNDS = 1.06
PATIENT_ROUNDS = 14  # played, however slow, before giving up on a gain that may be there
MANY_ROUNDS = 40  # from here on, more are played only for a gain that looks likely


def mean_and_error(gains: Sequence[float]) -> tuple[float, float]:
    return fmean(gains), stdev(gains) / math.sqrt(len(gains))


def _interval(gains: Sequence[float], t: float) -> Speedup:
    mean, error = mean_and_error(gains)
    return Speedup(math.exp(mean), math.exp(mean - t * error), math.exp(mean + t * error))


def speedup_at_one_look(gains: Sequence[float]) -> Speedup:
    if len(gains) < 2:
        return Speedup(math.exp(gains[0]))
    return _interval(gains, _ONE_LOOK[min(len(gains), max(_ONE_LOOK))])


def speedup_at_last_look(gains: Sequence[float]) -> Speedup:
    """For a number of rounds that is in LOOKS."""
    return _interval(gains, LOOKS[len(gains)])


def speedup_when_time_is_up(gains: Sequence[float]) -> Speedup:
    """Only for a number of rounds that the clock chose, and not the gains."""
    passed = [t for look, t in _AFTER_LOOK.items() if look <= len(gains)]
    return _interval(gains, passed[-1]) if passed else Speedup(math.exp(fmean(gains)))


def is_faster(speedup: Speedup) -> bool:
    return speedup.low is not None and speedup.low > SMALLEST_GAIN


def next_look(rounds: int) -> int:
    return next(look for look in LOOKS if look > rounds)


def is_clear(gains: Sequence[float]) -> bool:
    """Whether confirmation may stop here. Giving up early can't make a false win."""
    rounds = len(gains)
    if rounds not in LOOKS:
        return False
    if rounds == max(LOOKS):
        return True
    speedup = speedup_at_last_look(gains)
    if is_faster(speedup):
        assert speedup.high
        narrow = max(NARROW, speedup.ratio**0.5)  # a large gain needs less precision
        return rounds >= ENOUGH_ROUNDS or speedup.high / speedup.ratio < narrow
    mean, error = mean_and_error(gains)
    hope = (2 if rounds < PATIENT_ROUNDS else 1 if rounds < MANY_ROUNDS else 0.5) * error
    return rounds >= 5 and mean + hope < math.log(WORTH_MORE_ROUNDS)
