"""The time that `--timeout` leaves."""

import math
import time
from collections.abc import Callable


class OutOfTime(Exception):
    """No fault of the configuration that was running."""


class Deadline:
    def __init__(
        self, seconds: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock = clock
        self._seconds = math.inf if seconds is None else seconds
        self._end = clock() + self._seconds

    @property
    def seconds(self) -> float:
        """In all."""
        return self._seconds

    @property
    def is_set(self) -> bool:
        return self._seconds < math.inf

    @property
    def left(self) -> float:
        return self._end - self.clock()

    def cap(self, seconds: float = math.inf) -> float:
        """How long to wait for something that may take `seconds`."""
        if (left := self.left) <= 0:
            raise OutOfTime
        return min(seconds, left)
