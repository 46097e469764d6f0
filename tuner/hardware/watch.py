"""What else the machine did while a sample was timed."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

import psutil

from tuner.core.outcome import GpuUse
from tuner.hardware import cpu, gpu

GPU_POLL_SECONDS = 0.25
SLEEP_SECONDS = 2.0  # the time of day runs on while a machine sleeps; the monotonic clock stops


class Watch:
    """A context manager. Its readings are there once the block has ended."""

    def __init__(self, server: Sequence[psutil.Process], gpus: Sequence[gpu.Gpu]) -> None:
        self._ours = [psutil.Process(), *server]
        self._readings: dict[gpu.Gpu, list[gpu.Reading]] = {card: [] for card in gpus}
        self._ended = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)
        self.other_cpu_load = 0.0
        self.other_gpu_load: float | None = None
        self.slept = False
        self.shared = False  # other people used the same server

    def __enter__(self) -> "Watch":
        self._time_of_day, self._started = time.time(), time.monotonic()
        self._own_before, self._busy_before = self._own_seconds(), cpu.busy_seconds()[0]
        self._poller.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._poller.join()
        elapsed = time.monotonic() - self._started
        busy, processors = cpu.busy_seconds()
        own = self._own_seconds()
        # A process that died takes its account with it, and then nothing can be said.
        if own.keys() == self._own_before.keys():
            others = busy - self._busy_before - sum(own.values()) + sum(self._own_before.values())
            # Clocks tick at 100 Hz, which alone would look like load in a very short sample.
            self.other_cpu_load = max(others - 0.03, 0) / (elapsed * processors)
        loads = [gpu.load_from_others(card, own, self._time_of_day) for card in self._readings]
        self.other_gpu_load = max((load for load in loads if load is not None), default=None)
        self.slept = time.time() - self._time_of_day - elapsed > SLEEP_SECONDS

    def gpu_use(self) -> list[GpuUse]:
        use = []
        for card, readings in self._readings.items():
            memory = [r.used_bytes for r in readings if r.used_bytes is not None]
            rates = [r.utilisation for r in readings if r.utilisation is not None]
            use.append(
                GpuUse(card.uuid, max(memory, default=None), fmean(rates) if rates else None)
            )
        return use

    def _poll(self) -> None:
        while self._readings:
            for card, readings in self._readings.items():
                readings.append(gpu.read(card))
            if self._ended.wait(GPU_POLL_SECONDS):
                return

    def _own_seconds(self) -> dict[int, float]:
        seconds = {}
        for process in self._ours:
            with suppress(psutil.Error):
                times = process.cpu_times()
                seconds[process.pid] = times.user + times.system
        return seconds
