"""What other programs take all the time, as a desktop does. It is the user's real condition."""

from collections import deque
from collections.abc import Iterable
from statistics import median

from tuner.core.outcome import MAX_STEADY_LOAD

_FEWEST_READINGS, _MOST_READINGS = 3, 9


class SteadyLoad:
    def __init__(self, earlier: Iterable[float | None] = ()) -> None:
        self._readings = deque((load for load in earlier if load is not None), _MOST_READINGS)

    def note(self, load: float | None) -> None:
        if load is not None:
            self._readings.append(load)

    def beyond(self, load: float | None) -> float:
        """The part of a load that isn't always there, and so disturbs a timing."""
        usual = median(self._readings) if len(self._readings) >= _FEWEST_READINGS else 0
        return max((load or 0) - (usual if usual <= MAX_STEADY_LOAD else 0), 0)
