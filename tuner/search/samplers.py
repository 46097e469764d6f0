"""Optuna samplers that propose only what the frontier holds, and so never repeat themselves."""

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

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.knobs import Cost, knob
from tuner.search.frontier import Frontier
from tuner.search.priors import Priors
from tuner.search.surrogate import surrogate_for
from tuner.study.costs import Costs
from tuner.study.study import Study

TPE_ATTEMPTS = 20
BUILD_LOADS = 4  # a build reads and writes all weights, and converts them
GUARD_TRIALS = 1.5  # a drift measurement is a load, the prompt, and a token for each position


class FrontierSampler(BaseSampler):
    def __init__(
        self, study: Study, frontier: Frontier, priors: Priors, seed: int, hints: Sequence[Config]
    ) -> None:
        self.study, self.frontier, self.priors, self.seed = study, frontier, priors, seed
        self._hints = list(filter(None, map(study.space.choice_for, hints)))
        self._random = random.Random(seed)

    @abstractmethod
    def propose(self, trial: FrozenTrial) -> Config: ...

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.study.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        config = next(filter(self.frontier.holds, self._hints), None) or self.propose(trial)
        return {name: config[name] for name in search_space}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise AssertionError("all knobs are sampled together")


class GuidedSampler(FrontierSampler):
    """Takes the largest expected improvement for each second that the trial would cost."""

    def propose(self, trial: FrozenTrial) -> Config:
        study, candidates = self.study, self.frontier.open
        surrogate, costs = surrogate_for(study, self.priors), Costs.of(study)
        admitted = [trial.config for trial in study.admitted()]
        times = surrogate.predict(admitted).seconds
        best, predicted = times.min(), surrogate.predict(candidates, admitted[times.argmin()])
        gain = _expected_improvement(np.log(best / predicted.seconds), predicted.spread)
        cost = costs.load + costs.requests * (
            predicted.prompt + predicted.answer * costs.short_share
        )
        running = configs.server_variables(study.trials[-1].config)
        built = {t.config["quantization"] for t in study.trials}
        awaited: dict[str, bool] = {}
        for index, config in enumerate(candidates):
            cost[index] += costs.restart * (configs.server_variables(config) != running)
            cost[index] += costs.load * BUILD_LOADS * (config["quantization"] not in built)
            combination = repr(configs.answer_changing(config))
            if combination not in awaited:
                awaited[combination] = study.evidence.awaits_guard(config)
            if awaited[combination]:
                gain[index] *= self.priors.chance_to_keep_answers(study.evidence.lossy(config))
                cost[index] += costs.trial * GUARD_TRIALS / 2
        ties = np.random.default_rng(self._random.getrandbits(32)).uniform(1, 1.02, len(cost))
        return candidates[int(np.argmax(gain / cost * ties))]


class TpeSampler(FrontierSampler):
    def propose(self, trial: FrozenTrial) -> Config:
        tpe = optuna.samplers.TPESampler(seed=self._random.getrandbits(32))
        for _ in range(TPE_ATTEMPTS):
            values = {
                name: tpe.sample_independent(self.study.optuna, trial, name, distribution)
                for name, distribution in self.study.distributions.items()
            }
            config = self.study.space.choice_for(values)
            if config and self.frontier.holds(config):
                return config
        return self._random.choice(self.frontier.open)


class RandomSampler(FrontierSampler):
    def propose(self, trial: FrozenTrial) -> Config:
        return self._random.choice(self.frontier.open)


class GridSampler(FrontierSampler):
    """Goes through the space with the fewest builds, and then the fewest restarts."""

    def propose(self, trial: FrozenTrial) -> Config:
        last = self.study.trials[-1].config

        def dearest_change(config: Config) -> Cost:
            return max((knob(n).cost for n in configs.changes(config, last)), default=Cost.RELOAD)

        return min(self.frontier.open, key=dearest_change)


SAMPLERS: dict[str, type[FrontierSampler]] = {
    "guided": GuidedSampler,
    "tpe": TpeSampler,
    "random": RandomSampler,
    "grid": GridSampler,
}


def _expected_improvement(lead: Any, spread: Any) -> Any:
    z = lead / spread
    below = 0.5 * np.vectorize(math.erfc)(-z / math.sqrt(2))
    return np.maximum(lead * below + spread * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi), 1e-300)
