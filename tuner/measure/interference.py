"""How much other programs disturb a timing."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median

from tuner.core.outcome import MAX_STEADY_LOAD, Sample
from tuner.hardware.resource_monitor import ResourceMonitor
from tuner.servers.read_back import Loaded

_FEWEST_READINGS, _MOST_READINGS = 3, 9


class SteadyLoad:
    """What they take all the time, as a desktop does, is the user's real condition."""

    def __init__(self, earlier: Iterable[float | None] = ()) -> None:
        self._readings = deque((load for load in earlier if load is not None), _MOST_READINGS)

    def note(self, load: float | None) -> None:
        if load is not None:
            self._readings.append(load)

    def beyond(self, load: float | None) -> float:
        """The part of a load that isn't always there, and so disturbs a timing."""
        usual = median(self._readings) if len(self._readings) >= _FEWEST_READINGS else 0
        return max((load or 0) - (usual if usual <= MAX_STEADY_LOAD else 0), 0)


class Interference:
    def __init__(self, earlier: Sequence[Sample] = ()) -> None:
        """`earlier` samples on this machine show what other programs usually take."""
        self._cpu_load = SteadyLoad(sample.other_cpu_load for sample in earlier)
        self._gpu_load = SteadyLoad(sample.other_gpu_load for sample in earlier)

    def note(self, monitor: ResourceMonitor) -> None:
        self._cpu_load.note(monitor.other_cpu_load)
        self._gpu_load.note(monitor.other_gpu_load)

    def of(self, monitor: ResourceMonitor, loaded: Loaded) -> float:
        cpu_experts = loaded.memory.spilled_experts or loaded.effective.get("cpu_moe_layers")
        on_gpu = loaded.listed_as_on_gpu and not cpu_experts
        # A model that is wholly on a GPU needs little of the CPU, and minds its load far less.
        cpu_matters = self._cpu_load.beyond(monitor.other_cpu_load) / (3 if on_gpu else 1)
        gpu_matters = self._gpu_load.beyond(monitor.other_gpu_load)
        return max(cpu_matters, gpu_matters, float(monitor.shared))
