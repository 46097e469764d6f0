"""Ends a private server that hangs, or that is still at work when the run's time is up.

A load, a build or a first call may rightly take hours, so no deadline tells them from a hang.
What does is that a hung server and its runners use no processor time and read nothing.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from tuner.core.deadline import Deadline

STILL_SECONDS = 300.0
LOOKS = 10
IDLE_SHARE = 0.01  # of one processor; Ollama's own polling of a runner stays under this
IDLE_BYTES = 1e6


class Watchdog:
    def __init__(
        self,
        deadline: Deadline,
        awaited: Callable[[], bool],
        processes: Callable[[], Sequence[psutil.Process]],
        end: Callable[[], None],
    ) -> None:
        """`awaited` says whether the tuner is waiting for the server."""
        self._deadline, self._awaited = deadline, awaited
        self._processes, self._end = processes, end
        self._dismissed = threading.Event()
        self.found_hung = False
        threading.Thread(target=self._monitor, daemon=True).start()

    def dismiss(self) -> None:
        self._dismissed.set()

    def _monitor(self) -> None:
        gap, still, before = STILL_SECONDS / LOOKS, 0, (0.0, 0.0)
        while not self._dismissed.wait(max(min(gap, self._deadline.left), 0.05)):
            if not self._awaited():
                still = 0
                continue
            now = self._work_done()
            idle = abs(now[0] - before[0]) < IDLE_SHARE * gap and now[1] - before[1] < IDLE_BYTES
            still, before = (still + 1) * idle, now
            self.found_hung = still >= LOOKS
            if self.found_hung or self._deadline.left <= 0:
                self._end()
                return

    def _work_done(self) -> tuple[float, float]:
        seconds = read = 0.0
        for process in self._processes():
            with suppress(psutil.Error, AttributeError):  # macOS counts no reads
                seconds += sum(process.cpu_times()[:2])
                counters = process.io_counters()
                read += counters.read_bytes + getattr(counters, "read_chars", 0)
        return seconds, read
