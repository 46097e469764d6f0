"""Optuna samplers that propose only what the pool holds, and so never repeat themselves."""

import math
import random
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tuner.core.metrics import LATENCY
from tuner.core.values import Config
from tuner.knobs import Cost, knob
from tuner.knobs import config as configs
from tuner.search.candidate_pool import CandidatePool
from tuner.search.enough import worth_trying
from tuner.search.offers import costs_to_beat, offered_cost
from tuner.search.priors import Priors
from tuner.search.surrogate import Array, surrogate_for
from tuner.storage.optuna_adapter import distributions
from tuner.study.costs import Costs
from tuner.study.eligibility import rule_on_config
from tuner.study.study import Study

TPE_ATTEMPTS = 20
BUILD_LOADS = 4  # a build reads and writes all weights, and converts them
GUARD_TRIALS = 1.5  # a drift measurement is a load, the prompt, and a token for each position


class PoolSampler(BaseSampler):
    def __init__(
        self, study: Study, pool: CandidatePool, priors: Priors, seed: int, hints: Sequence[Config]
    ) -> None:
        self.study, self.pool, self.priors, self.seed = study, pool, priors, seed
        self._hints = list(filter(None, map(study.space.choice_for, hints)))
        self._random = random.Random(seed)

    @abstractmethod
    def propose(self, stored: optuna.Study, trial: FrozenTrial) -> Config: ...

    @property
    def _last(self) -> Config:
        """What this worker's server is likely to be running."""
        own = (t for t in reversed(self.study.trials) if t.machine_id == self.study.machine_id)
        return next(own, self.study.trials[0]).config

    def _cures(self) -> list[Config]:
        """All at once. Each is tried alone only where they fail together."""
        space, trials = self.study.space, self.study.trials
        together = space.choice_for(space.cures)
        if not together or any(t.config == together and not t.outcome.sample for t in trials):
            return list(filter(None, (space.choice_for(dict([c])) for c in space.cures.items())))
        return [together]

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return distributions(self.study.space.parameters())

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        lost = self.study.abandoned
        # One that was lost twice may be what ends its workers.
        first = [
            *(config for config in lost if lost.count(config) == 1),
            *self._cures(),
            *self._hints,
        ]
        config = next(filter(self.pool.holds, first), None) or self.propose(study, trial)
        return {name: config[name] for name in search_space}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise AssertionError("all knobs are sampled together")


class GuidedSampler(PoolSampler):
    """Takes the largest expected improvement for each second that the trial would cost."""

    def propose(self, stored: optuna.Study, trial: FrozenTrial) -> Config:
        study = self.study
        candidates = worth_trying(study, self.priors, self.pool.open) or self.pool.open
        costs, gain = Costs.of(study), self._promise(candidates)
        call = surrogate_for(study, self.priors, LATENCY).predict(candidates)
        cost = costs.load + costs.calls * (call.prompt + call.answer * costs.short_share)
        running = configs.server_variables(self._last)
        built = {t.config["quantization"] for t in study.trials}
        awaited: dict[str, bool] = {}
        for index, config in enumerate(candidates):
            cost[index] += costs.restart * (configs.server_variables(config) != running)
            cost[index] += costs.load * BUILD_LOADS * (config["quantization"] not in built)
            combination = repr(configs.answer_changing(config))
            if combination not in awaited:
                awaited[combination] = rule_on_config(config, study.evidence).pending
            if awaited[combination]:
                gain[index] *= self.priors.chance_to_keep_answers(study.evidence.lossy(config))
                cost[index] += costs.trial * GUARD_TRIALS / 2
        ties = np.random.default_rng(self._random.getrandbits(32)).uniform(1, 1.02, len(cost))
        return candidates[int(np.argmax(gain / cost * ties))]

    def _promise(self, candidates: list[Config]) -> Array:
        """The expected improvement, times the chance to keep each requirement."""
        study, promise = self.study, np.ones(len(candidates))
        admitted = study.admitted()
        if study.constraint_ratio(admitted[0]) <= 1:
            surrogate = surrogate_for(study, self.priors)
            costs = surrogate.costs(admitted)
            predicted = surrogate.predict(candidates, admitted[costs.argmin()].config)
            to_beat = costs_to_beat(
                study, costs.min(), candidates, offered_cost(study, self.priors)
            )
            promise = _expected_improvement(np.log(to_beat / predicted.cost), predicted.spread)
        for requirement in study.evidence.limits.requirements:
            predicted = surrogate_for(study, self.priors, requirement.metric).predict(candidates)
            room = -np.log(predicted.cost * requirement.constraint_ratio(1))
            promise = promise * np.maximum(_below(room / predicted.spread), 1e-30)
        return promise


class TpeSampler(PoolSampler):
    def propose(self, stored: optuna.Study, trial: FrozenTrial) -> Config:
        tpe = optuna.samplers.TPESampler(seed=self._random.getrandbits(32))
        for _ in range(TPE_ATTEMPTS):
            values = {
                name: tpe.sample_independent(stored, trial, name, distribution)
                for name, distribution in distributions(self.study.space.parameters()).items()
            }
            config = self.study.space.choice_for(values)
            if config and self.pool.holds(config):
                return config
        return self._random.choice(self.pool.open)


class RandomSampler(PoolSampler):
    def propose(self, stored: optuna.Study, trial: FrozenTrial) -> Config:
        return self._random.choice(self.pool.open)


class GridSampler(PoolSampler):
    """Goes through the space with the fewest builds, and then the fewest restarts."""

    def propose(self, stored: optuna.Study, trial: FrozenTrial) -> Config:
        last = self._last

        def dearest_change(config: Config) -> Cost:
            return max((knob(n).cost for n in configs.changes(config, last)), default=Cost.RELOAD)

        return min(self.pool.open, key=dearest_change)


SAMPLERS: dict[str, type[PoolSampler]] = {
    "guided": GuidedSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}


def _expected_improvement(lead: Any, spread: Any) -> Any:
    z = lead / spread
    density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return np.maximum(lead * _below(z) + spread * density, 1e-150)


def _below(z: Any) -> Any:
    return 0.5 * np.vectorize(math.erfc)(-z / math.sqrt(2))
