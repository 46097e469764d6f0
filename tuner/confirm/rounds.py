"""Rounds in which rivals are timed afresh, one load a sample, in random order."""

import math
import random
from collections.abc import Sequence

from tuner.core.config import Config, key
from tuner.core.outcome import Measure, Outcome, Sample, Status, TrialFailed, equally_long


class RivalFailed(TrialFailed):
    def __init__(self, config: Config, outcome: Outcome) -> None:
        super().__init__(outcome.status, outcome.reason)
        self.config = config


class Rounds:
    def __init__(self, measure: Measure, seed: int) -> None:
        self._measure, self._random = measure, random.Random(seed)
        self.outcomes: dict[str, Outcome] = {}  # each configuration's latest

    def play(self, rivals: Sequence[Config], *, whole_answer: bool = False) -> list[Sample]:
        """One sample for each rival, in the order in which they are given."""
        samples = {}
        for index in self._random.sample(range(len(rivals)), len(rivals)):
            outcome = self._measure(rivals[index], whole_answer=whole_answer)
            if outcome.status is not Status.MEASURED or not outcome.sample:
                raise RivalFailed(rivals[index], outcome)
            self.outcomes[key(rivals[index])], samples[index] = outcome, outcome.sample
        return equally_long([samples[index] for index in range(len(rivals))])


def gain(before: Sample, after: Sample) -> float:
    return math.log(before.seconds / after.seconds)


def mostly_noisy(rounds: Sequence[tuple[Sample, Sample]]) -> bool:
    return 2 * sum(before.noisy or after.noisy for before, after in rounds) > len(rounds)
