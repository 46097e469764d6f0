"""Rounds in which rivals are timed afresh, one load a sample, in random order."""

import math
import random
from collections.abc import Sequence

from tuner.core.config import Config, key
from tuner.core.metrics import LATENCY, Metric
from tuner.core.outcome import Measure, Outcome, Sample, Status, TrialFailed, equally_long


class RivalFailed(TrialFailed):
    def __init__(self, config: Config, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.config = config


class Rounds:
    def __init__(self, measure: Measure, seed: int) -> None:
        self._measure, self._random = measure, random.Random(seed)
        self.outcomes: dict[str, Outcome] = {}  # each configuration's, if possible like a trial's

    def play(self, rivals: Sequence[Config], *, whole_answer: bool = False) -> list[Sample]:
        """One sample for each rival, in the order in which they are given."""
        samples = {}
        for index in self._random.sample(range(len(rivals)), len(rivals)):
            outcome = self._measure(rivals[index], whole_answer=whole_answer)
            samples[index] = self._sample(rivals[index], outcome)
        return equally_long([samples[index] for index in range(len(rivals))])

    def race(self, slow: Config, fast: Config, bound: float) -> tuple[float, Sample]:
        """The least that the first takes, which is stopped at the bound, and the other's sample."""
        outcomes = {}
        for config, limit in self._random.sample([(slow, bound), (fast, None)], 2):
            outcomes[key(config)] = self._measure(config, whole_answer=True, give_up_after=limit)
        before = outcomes[key(slow)]
        at_least = before.gave_up_after or self._sample(slow, before).seconds
        return at_least, self._sample(fast, outcomes[key(fast)])

    def _sample(self, config: Config, outcome: Outcome) -> Sample:
        if outcome.status is not Status.MEASURED or not outcome.sample:
            raise RivalFailed(config, outcome.status, outcome.reason)
        self.outcomes.setdefault(key(config), outcome)
        return outcome.sample


def gain(before: Sample, after: Sample, metric: Metric = LATENCY) -> float:
    return math.log(metric.cost([before]) / metric.cost([after]))


def mostly_noisy(rounds: Sequence[tuple[Sample, Sample]]) -> bool:
    return 2 * sum(before.noisy or after.noisy for before, after in rounds) > len(rounds)
