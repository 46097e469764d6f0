"""The rival: a plain Optuna loop with one full call a trial, under the same validity rules."""

import math
from collections.abc import Callable, Iterator

import optuna

from tuner.core.outcome import Outcome
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.quality.guard import Guard, Meter
from tuner.space.space import Space
from tuner.study.eligibility import rule_on_config
from tuner.study.evidence import Evidence


def plain_search(
    space: Space,
    measure: Callable[[Config], Outcome],
    meter: Meter,
    sampler: optuna.samplers.BaseSampler,
) -> Iterator[Config]:
    """Yields the best trial so far, after each trial."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    choices = {
        name: list(dict.fromkeys(space.resolved({name: value})[name] for value in values))
        for name, values in space.choices.items()
    }
    evidence = Evidence(space.baseline)
    guard = Guard(evidence, evidence.add, [space.baseline], lambda _: meter, Progress())
    study = optuna.create_study(sampler=sampler)
    best, best_seconds = space.baseline, measure(space.baseline).seconds or math.inf
    own = {name: space.resolved(best)[name] for name in choices}
    if all(own[name] in values for name, values in choices.items()):
        kinds = {n: optuna.distributions.CategoricalDistribution(v) for n, v in choices.items()}
        study.add_trial(optuna.create_trial(params=own, distributions=kinds, value=best_seconds))
    yield best
    while True:
        trial = study.ask()
        config = space.complete({n: trial.suggest_categorical(n, v) for n, v in choices.items()})
        seconds = measure(config).seconds
        if seconds and seconds < best_seconds and guard.examine(config):
            best, best_seconds = config, seconds
        if seconds and not rule_on_config(config, evidence).is_refusal:
            study.tell(trial, seconds)
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        yield best
