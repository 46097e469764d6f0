"""The trials whose result may have been the moment's doing, and not the configuration's."""

import numpy as np

from tuner.core.outcome import PASSING, Trial
from tuner.knobs.config import key
from tuner.search.priors import Priors
from tuner.search.surrogate import Surrogate
from tuner.study.study import Study

MAX_DOUBTFUL = 3
_HOPE = 2  # standard deviations


def doubtful(study: Study, priors: Priors) -> list[Trial]:
    """Those with one late or noisy sample that, going by all other trials, could be the best."""
    trials = _with_one_poor_sample(study)
    if not trials or not study.objective.timed:
        return []
    leader = study.admitted()[0].config
    model = Surrogate(study, priors, study.objective, guessing=False)
    predicted = model.predict([leader, *(trial.config for trial in trials)], against=leader)
    lag = np.log(predicted.cost[1:] / predicted.cost[0]) / predicted.spread[1:]
    return [trials[index] for index in np.argsort(lag)[:MAX_DOUBTFUL] if lag[index] < _HOPE]


def _with_one_poor_sample(study: Study) -> list[Trial]:
    timed = {key(trial.config) for trial in study.trials if trial.outcome.sample}
    quietly_repeated = {repeat.of for repeat in study.repeats if not repeat.sample.noisy}
    found = []
    for trial in study.trials[1:]:
        outcome = trial.outcome
        if outcome.sample:
            is_poor = outcome.sample.noisy and trial.number not in quietly_repeated
            is_poor &= not study.ruling(trial).is_refusal
        else:
            is_poor = bool(outcome.gave_up_after) and key(trial.config) not in timed
            is_poor &= outcome.status not in PASSING  # those are retried anyway
        if is_poor:
            found.append(trial)
    return found
