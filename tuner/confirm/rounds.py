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
            if outcome.status is not Status.MEASURED or not outcome.sample:
                raise RivalFailed(rivals[index], outcome.status, outcome.reason)
            self.outcomes.setdefault(key(rivals[index]), outcome)
            samples[index] = outcome.sample
        return equally_long([samples[index] for index in range(len(rivals))])


def gain(before: Sample, after: Sample, metric: Metric = LATENCY) -> float:
    return math.log(metric.cost([before]) / metric.cost([after]))


def mostly_noisy(rounds: Sequence[tuple[Sample, Sample]]) -> bool:
    return 2 * sum(before.noisy or after.noisy for before, after in rounds) > len(rounds)
