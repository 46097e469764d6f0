"""What a search has ruled out, and when more of it isn't worth the wait."""

import math
from collections.abc import Sequence

import numpy as np

from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.search.offers import costs_to_beat, offered_cost
from tuner.search.priors import Priors
from tuner.search.surrogate import surrogate_for
from tuner.study.costs import Costs
from tuner.study.study import Study
from tuner.study.verdict import MIN_FAIR_TRIALS

SMALL_GAIN = 0.05
MAX_TRIALS = 24  # without a budget
MIN_TRIALS_WITH_A_LARGE_GAIN = 6
# In standard deviations. A configuration has one chance in six of beating the first, which decides
# on more trials, and one in 20 of beating the second, which the user is told.
HOPE, RULED_OUT = 1.0, 1.65
NO_EFFECT = 0.02
_LIKELY_REFUSED = 0.5


def fewest_trials(study: Study) -> int:
    return MIN_TRIALS_WITH_A_LARGE_GAIN if Costs.of(study).is_gain_large else MIN_FAIR_TRIALS


def gain_left(
    study: Study, priors: Priors, best: Config, others: Sequence[Config], luck: float
) -> float:
    """The most that any of the others is likely to gain on the best, with its answers kept."""

    def may_keep_answers(config: Config) -> bool:
        if study.evidence.drift(config) or study.evidence.limits.max_drift is None:
            return True  # one that drifts too far is not among them
        return priors.chance_to_keep_answers(study.evidence.lossy(config)) > _LIKELY_REFUSED

    rivals = list(filter(may_keep_answers, _as_cured_as(study, best, others)))
    return max(_hopes(study, priors, best, rivals, luck, offered_cost(study, priors)), default=0)


def worth_trying(study: Study, priors: Priors, untried: list[Config]) -> list[Config]:
    """Those in which no cured fault returns, and no spent knob is changed."""
    if study.evidence.limits.requirements:
        return untried  # either may be what keeps a limit
    baseline, leader = study.space.baseline, study.admitted()[0].config
    spent = spent_knobs(study, priors, leader)
    cured = _as_cured_as(study, leader, untried)
    return [config for config in cured if not spent & configs.changes(config, baseline).keys()]


def _as_cured_as(study: Study, best: Config, others: Sequence[Config]) -> list[Config]:
    """Those that bring back no fault which the best is cured of."""
    baseline = study.space.baseline
    cured = configs.harmless(study.space.cures).keys() & configs.changes(best, baseline).keys()
    return [config for config in others if all(config[name] != baseline[name] for name in cured)]


def spent_knobs(study: Study, priors: Priors, best: Config) -> set[str]:
    """Those that were tried, and of which no value is likely to add anything to the best."""
    space, spent = study.space, set()
    tried = [configs.changes(t.config, space.baseline) for t in study.trials if t.outcome.sample]
    for name, values in space.choices.items():
        own = space.baseline[name]
        if best[name] != own or not any(name in changes for changes in tried):
            continue
        nearby = (space.choice_for(best | {name: value}) for value in values)
        others = [config for config in nearby if config and config[name] != own]
        if others and max(_hopes(study, priors, best, others, HOPE)) < NO_EFFECT:
            spent.add(name)
    return spent


def _hopes(
    study: Study,
    priors: Priors,
    best: Config,
    others: Sequence[Config],
    luck: float,
    offered: float = math.inf,
) -> list[float]:
    predicted = surrogate_for(study, priors).predict([best, *others], against=best)
    to_beat = costs_to_beat(study, predicted.cost[0], others, offered)
    leads = np.log(to_beat / predicted.cost[1:]) + luck * predicted.spread[1:]
    return [math.expm1(lead) for lead in leads]
