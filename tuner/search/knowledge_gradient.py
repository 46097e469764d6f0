"""What one more timing of a configuration is worth, whether it is new or has been tried.

It is the knowledge gradient of Frazier, Powell and Dayanik: the expected improvement of the best
configuration that we would name afterwards. Only one that has been timed can be named.
"""

import math
from collections.abc import Sequence

import numpy as np

from tuner.core.outcome import Status
from tuner.core.values import Config
from tuner.search import ranking
from tuner.search.offers import AS_GOOD
from tuner.search.surrogate import Array, Surrogates
from tuner.study.offers import WORTH_A_PRICE

_RIVALS = 10
_SURPRISES = np.linspace(-4, 4, 25)
_WEIGHTS = np.exp(-(_SURPRISES**2) / 2) / np.exp(-(_SURPRISES**2) / 2).sum()


def worth_of_timing(
    surrogates: Surrogates, candidates: Sequence[Config], seeds: Sequence[int], machine: str
) -> Array:
    """Each one's expected gain on the log scale, times its chance to keep each requirement."""
    study, worth = surrogates.study, np.ones(len(candidates))
    if study.constraint_ratio(study.admitted()[0]) <= 1:
        worth = _expected_gains(surrogates, candidates, seeds, machine)
    else:
        worth *= [not study.timed_trial(config) for config in candidates]
    for requirement in study.evidence.limits.requirements:
        predicted = surrogates(requirement.metric).predict(candidates)
        room = -np.log(predicted.cost * requirement.constraint_ratio(1))
        worth = worth * np.maximum(ranking.normal_below(room / predicted.spread), 1e-30)
    return worth


def _expected_gains(
    surrogates: Surrogates, candidates: Sequence[Config], seeds: Sequence[int], machine: str
) -> Array:
    study = surrogates.study
    free, offered = (
        [trial.config for trial in ranking.ranked(surrogates, trials)[:_RIVALS]]
        for trials in (study.admitted(), study.with_status(Status.SMALLER_CONTEXT))
    )
    rivals = [*free, *offered]
    # A smaller context competes with the others of its kind, and must be worth its price.
    is_priced = np.array([ranking.holds_less(study, config) for config in candidates])
    price = math.log(WORTH_A_PRICE)
    known = np.tile(ranking.scores(surrogates, rivals), (len(candidates), 1))
    known[:, len(free) :] += np.where(is_priced, price, math.inf)[:, None]
    # A gain too small to act on is worth nothing, so the best of each kind has a head start.
    known[:, 0] -= ranking.WORTH_A_CHANGE
    known[:, len(free) : len(free) + 1] -= math.log(AS_GOOD)
    own = ranking.scores(surrogates, candidates) + price * is_priced
    shifts = surrogates().shifts(candidates, seeds, rivals, machine)[:, :, None] * _SURPRISES
    without = (known[:, :, None] + shifts[:, :-1]).min(1)
    with_it = np.minimum(without, own[:, None] + shifts[:, -1])
    chance = np.array([ranking.chance_to_keep_answers(surrogates, c) for c in candidates])
    after = chance * (with_it @ _WEIGHTS) + (1 - chance) * (without @ _WEIGHTS)
    # One that only awaits the measurement of its drift can be named without another timing.
    is_timed = np.array([bool(study.timed_trial(config)) for config in candidates])
    before = known.min(1) - chance * is_timed * np.maximum(known.min(1) - own, 0)
    return np.asarray(np.maximum(before - after, 0))
