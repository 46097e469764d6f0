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
        for name, values in space.parameters().items()
        if name in space.choices
    }
    evidence = Evidence(space.baseline)
    guard = Guard(evidence, lambda: None, [space.baseline], lambda _: meter, Progress())
    study = optuna.create_study(sampler=sampler)
    study.enqueue_trial({name: space.resolved(space.baseline)[name] for name in choices})
    best, best_seconds = space.baseline, math.inf
    while True:
        trial = study.ask()
        config = space.complete({n: trial.suggest_categorical(n, v) for n, v in choices.items()})
        config = config if trial.number else space.baseline
        seconds = measure(config).seconds
        if seconds and seconds < best_seconds and guard.examine(config):
            best, best_seconds = config, seconds
        if seconds and not rule_on_config(config, evidence).is_refusal:
            study.tell(trial, seconds)
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        yield best
