"""Which configuration is worth offering at a price, going by the trials."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from tuner.core.outcome import Status
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.search.priors import Priors
from tuner.search.surrogate import Array, surrogate_for
from tuner.study.offers import WORTH_A_PRICE
from tuner.study.study import Study

AS_GOOD = 1.05  # A larger context is preferred while it costs no more than this.


def holds_less(study: Study, candidates: Sequence[Config]) -> list[bool]:
    least = study.least_context()
    return [int(config.get("num_ctx") or least) < least for config in candidates]


def costs_to_beat(
    study: Study, best: float, candidates: Sequence[Config], offered: float = math.inf
) -> Array:
    """A smaller context must be worth its price beside the `best` cost, and beat the `offered`."""
    return np.where(holds_less(study, candidates), min(best / WORTH_A_PRICE, offered), best)


def offered_cost(study: Study, priors: Priors) -> float:
    trials = study.refused_as(Status.SMALLER_CONTEXT)
    return float(min(surrogate_for(study, priors).costs(trials), default=math.inf))


def best_with_less_context(study: Study, priors: Priors) -> Config | None:
    if not (trials := study.refused_as(Status.SMALLER_CONTEXT)):
        return None
    return trials[int(surrogate_for(study, priors).costs(trials).argmin())].config


def with_less_context(
    study: Study, priors: Priors, winner: Config | None, least: int, *, or_untried: bool
) -> tuple[Config, int] | None:
    """Of the best with a context of at least `least`, the one that holds most, and its context.

    There is no winner to beat where nothing keeps the user's limits.
    """
    space, tried = study.space, {key(trial.config) for trial in study.trials}
    smaller = study.refused_as(Status.SMALLER_CONTEXT)
    options = [(trial.config, trial.context or 0) for trial in smaller]
    for trial, size in product(smaller, space.choices.get("num_ctx", []) if or_untried else []):
        config = space.choice_for(trial.config | {"num_ctx": size})
        if config and key(config) not in tried and holds_less(study, [config])[0]:
            options.append((config, int(size or 0)))
    if not (options := [(config, size) for config, size in options if size >= least]):
        return None
    costs = surrogate_for(study, priors).predict([config for config, _ in options]).cost
    near = [options[n] for n in np.argsort(costs) if costs[n] <= AS_GOOD * costs.min()]
    worthwhile = (option for option in near if _is_worth_it(study, priors, option[0], winner))
    return max(worthwhile, key=lambda option: option[1], default=None)


def with_more_drift(study: Study, priors: Priors, winner: Config) -> tuple[Config, float] | None:
    """The winner with the least further drift that is worth it, and a limit that admits that."""
    evidence, space, options = study.evidence, study.space, []
    for trial in study.refused_as(Status.DRIFTED):
        config = space.choice_for(winner | evidence.lossy(trial.config))
        drift = evidence.drift(trial.config)
        if (
            config
            and drift
            and space.can_run(config)
            and _is_worth_it(study, priors, config, winner)
        ):
            options.append((config, evidence.admitting_drift(drift)))
    return min(options, key=lambda option: option[1], default=None)


def _is_worth_it(study: Study, priors: Priors, config: Config, winner: Config | None) -> bool:
    if not winner:
        return True
    offered, free = surrogate_for(study, priors).predict([config, winner]).cost
    return bool(free >= WORTH_A_PRICE * offered)
