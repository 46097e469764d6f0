"""What else the machine did while a sample was timed."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import psutil

from tuner.core.outcome import GpuUse
from tuner.hardware import cpu, gpu
from tuner.hardware.awake import seconds_awake

GPU_POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 0.5
SLEEP_SECONDS = 2.0


class ResourceMonitor:
    """A context manager. Its readings are there once the block has ended."""

    def __init__(self, server: Sequence[psutil.Process], gpus: Sequence[gpu.Gpu]) -> None:
        self._ours = [psutil.Process(), *server]
        self._readings: dict[gpu.Gpu, list[tuple[float, gpu.Reading]]] = {c: [] for c in gpus}
        self._ended = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)
        self._frozen_seconds = 0.0
        self.other_cpu_load = 0.0
        self.other_gpu_load: float | None = None
        self.slept = False
        self.shared = False  # other people used the same server

    def __enter__(self) -> "ResourceMonitor":
        self._time_of_day, self._awake = time.time(), seconds_awake()
        self._started = time.perf_counter()
        self._own_before, self._busy_before = self._own_seconds(), cpu.busy_seconds()[0]
        self._poller.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._poller.join()
        elapsed = time.perf_counter() - self._started
        busy, processors = cpu.busy_seconds()
        own = self._own_seconds()
        # A process that died takes its account with it, and then nothing can be said.
        if own.keys() == self._own_before.keys():
            others = busy - self._busy_before - sum(own.values()) + sum(self._own_before.values())
            # Clocks tick at 100 Hz, which alone would look like load in a very short sample.
            self.other_cpu_load = max(others - 0.03, 0) / (elapsed * processors)
        # A laptop's standby can freeze programs while every clock runs on, and so does Ctrl-Z.
        self.other_cpu_load = max(self.other_cpu_load, self._frozen_seconds / elapsed)
        loads = [gpu.load_from_others(card, own, self._time_of_day) for card in self._readings]
        self.other_gpu_load = max((load for load in loads if load is not None), default=None)
        awake = seconds_awake() - self._awake
        self.slept = time.time() - self._time_of_day - awake > SLEEP_SECONDS

    def gpu_use(
        self, phases: Mapping[str, Sequence[tuple[float, float]]] | None = None
    ) -> list[GpuUse]:
        """`phases` has spans on the monotonic clock. One that no reading hit is left out."""
        ours, use = {process.pid for process in self._ours}, []
        for card, readings in self._readings.items():
            parts = {
                phase: _summary(card.uuid, within, ours)
                for phase, spans in (phases or {}).items()
                if (within := [r for at, r in readings if any(a <= at < b for a, b in spans)])
            }
            use.append(replace(_summary(card.uuid, [r for _, r in readings], ours), phases=parts))
        return use

    def _poll(self) -> None:
        gap, has_ended = GPU_POLL_SECONDS if self._readings else IDLE_POLL_SECONDS, False
        while not has_ended:
            for card, readings in self._readings.items():
                readings.append((time.monotonic(), gpu.read(card)))
            before = time.perf_counter()
            has_ended = self._ended.wait(gap)
            if (waited := time.perf_counter() - before) > gap + SLEEP_SECONDS:
                self._frozen_seconds += waited

    def _own_seconds(self) -> dict[int, float]:
        seconds = {}
        for process in self._ours:
            with suppress(psutil.Error):
                times = process.cpu_times()
                seconds[process.pid] = times.user + times.system
        return seconds


def _summary(uuid: str, readings: list[gpu.Reading], ours: Collection[int]) -> GpuUse:
    memory = [r.used_bytes for r in readings if r.used_bytes is not None]
    rates = [r.utilisation for r in readings if r.utilisation is not None]
    watts = [r.watts for r in readings if r.watts is not None]
    throttles = [r.throttled for r in readings if r.throttled is not None]
    # Where none of the ids is ours they may be a container's host's, and say nothing.
    others = [
        [size or 0 for pid, size in r.processes.items() if pid not in ours]
        for r in readings
        if r.processes and any(pid in ours for pid in r.processes)
    ]
    return GpuUse(
        uuid,
        peak_memory_bytes=max(memory, default=None),
        mean_utilisation=round(fmean(rates), 3) if rates else None,
        mean_watts=round(fmean(watts), 1) if watts else None,
        throttled=sorted({why for whys in throttles for why in whys}) if throttles else None,
        other_processes=max(map(len, others), default=None),
        other_memory_bytes=max(map(sum, others), default=None),
    )
