"""Rounds in which rivals are timed afresh, one load a sample, in random order."""

import math
import random
from collections import Counter
from collections.abc import Sequence

from tuner.core.metrics import LATENCY, Metric
from tuner.core.outcome import Measure, Outcome, Sample, Status, TrialFailed, equally_long
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.measure.retries import MAY_PASS

# Of one rival, over all its rounds. With more, one that fails now and then could still win.
MAX_RETRIES = 2


class RivalFailed(TrialFailed):
    def __init__(self, config: Config, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.config = config


class Rounds:
    def __init__(self, measure: Measure, seed: int) -> None:
        self._measure, self._random = measure, random.Random(seed)
        self.outcomes: dict[str, Outcome] = {}  # each configuration's, if possible like a trial's
        self._retries = Counter[str]()
        self._noisy: list[bool] = []

    @property
    def were_mostly_noisy(self) -> bool:
        return 2 * sum(self._noisy) > len(self._noisy)

    def play(self, rivals: Sequence[Config], *, whole_answer: bool = False) -> list[Sample]:
        """One sample for each rival, in the order in which they are given."""
        samples = {}
        for index in self._random.sample(range(len(rivals)), len(rivals)):
            outcome = self._outcome(rivals[index], whole_answer)
            samples[index] = self._sample(rivals[index], outcome)
        return equally_long([samples[index] for index in range(len(rivals))])

    def race(self, slow: Config, fast: Config, bound: float) -> tuple[float, Sample]:
        """The least that the first takes, which is stopped at the bound, and the other's sample."""
        outcomes = {}
        for config, limit in self._random.sample([(slow, bound), (fast, None)], 2):
            outcomes[key(config)] = self._outcome(config, True, limit)
        before = outcomes[key(slow)]
        at_least = before.gave_up_after if before.status is Status.TOO_SLOW else None
        at_least = at_least or self._sample(slow, before).seconds
        return at_least, self._sample(fast, outcomes[key(fast)])

    def _outcome(self, config: Config, whole_answer: bool, limit: float | None = None) -> Outcome:
        while True:
            outcome = self._measure(config, whole_answer=whole_answer, give_up_after=limit)
            if outcome.status not in MAY_PASS or self._retries[key(config)] == MAX_RETRIES:
                return outcome
            self._retries[key(config)] += 1

    def _sample(self, config: Config, outcome: Outcome) -> Sample:
        if outcome.status is not Status.MEASURED or not outcome.sample:
            raise RivalFailed(config, outcome.status, outcome.reason)
        self.outcomes.setdefault(key(config), outcome)
        self._noisy.append(outcome.sample.noisy)
        return outcome.sample


def gain(before: Sample, after: Sample, metric: Metric = LATENCY) -> float:
    return math.log(metric.cost([before]) / metric.cost([after]))


def mostly_noisy(rounds: Sequence[tuple[Sample, Sample]]) -> bool:
    return 2 * sum(before.noisy or after.noisy for before, after in rounds) > len(rounds)
