"""The time that a run gives itself where the user set no budget."""

import time
from collections.abc import Callable

from tuner.core.deadline import Deadline
from tuner.study.costs import Costs
from tuner.study.study import Study

CALLS = 55  # of the user's own
CALLS_WITH_A_LARGE_GAIN = 14  # they are better off with that now than with a little more later
SAMPLES_FOR_A_CALL = 2 / 3  # where loading takes longer than the call, loads are what is counted
MIN_SECONDS = 120


class Allowance(Deadline):
    """Steps are planned by it, and none is broken off: the least that a verdict needs is done."""

    def __init__(
        self, study: Study, started: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(clock=clock)
        self._study = study
        self._started = started

    @property
    def seconds(self) -> float:
        costs = Costs.of(self._study)
        call = costs.confirming_calls * costs.baseline_call
        calls = CALLS_WITH_A_LARGE_GAIN if costs.is_gain_large else CALLS
        return max(calls * max(call, SAMPLES_FOR_A_CALL * costs.whole_sample), MIN_SECONDS)

    @property
    def left(self) -> float:
        return self._started + self.seconds - self.clock()
