"""Which configurations are best, going by all measurements and not by one lucky timing."""

import math
from collections.abc import Sequence

import numpy as np

from tuner.core.outcome import Trial
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.search.surrogate import Array, Surrogates
from tuner.study.comparison import SMALLEST_GAIN
from tuner.study.study import Study

WORTH_A_CHANGE = 0.01  # Of two configurations that are as fast, the plainer one is better.
CAUTION = 0.5  # A lead must hold this many standard deviations below its estimate.


def scores(surrogates: Surrogates, candidates: Sequence[Config]) -> Array:
    """The predicted log costs, with a little added for each change. Lower is better."""
    baseline = surrogates.study.space.baseline
    changed = (configs.changes(config, baseline) for config in candidates)
    # A fixed placement stops fitting when the context or the free memory changes.
    changes = np.array([len(each) + 2 * configs.pins_placement(each) for each in changed])
    return np.asarray(np.log(surrogates().predict(candidates).cost) + WORTH_A_CHANGE * changes)


def ranked(surrogates: Surrogates, trials: Sequence[Trial]) -> list[Trial]:
    if not trials:
        return []
    order = np.argsort(scores(surrogates, [trial.config for trial in trials]), kind="stable")
    return [trials[index] for index in order]


def leader(surrogates: Surrogates) -> Trial:
    """The best of those that may win as things stand."""
    return ranked(surrogates, surrogates.study.admitted())[0]


def is_ahead(surrogates: Surrogates, config: Config, other: Config) -> bool:
    """Whether its gain is likely enough to spend time on."""
    return surrogates().lead(config, other).at(-CAUTION) > math.log(SMALLEST_GAIN)


def holds_less(study: Study, config: Config) -> bool:
    least = study.least_context()
    return int(config.get("num_ctx") or least) < least


def chance_to_keep_answers(surrogates: Surrogates, config: Config) -> float:
    evidence = surrogates.study.evidence
    lossy = evidence.lossy(config)
    if not lossy or evidence.limits.max_drift is None or evidence.drift(config):
        return 1.0  # One that was seen to drift too far is no candidate any more.
    return surrogates.priors.chance_to_keep_answers(lossy)


def normal_below(deviations: Array) -> Array:
    return np.asarray(0.5 * np.vectorize(math.erfc)(-deviations / math.sqrt(2)))
