"""Who works on a study. Optuna's own heartbeats don't run under ask and tell."""

import functools
import hashlib
import os
import socket
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tuner.storage.optuna_adapter import FAILURES, OptunaAdapter, group_of
from tuner.storage.schema import Attribute
from tuner.system.processes import is_running
from tuner.system.signals import uninterrupted

BEAT_SECONDS = 5.0
# Counted in our own beats, so that neither a wrong clock nor a database's outage kills anyone.
SILENT_BEATS = 6

_in_this_process: set[str] = set()


class Heartbeats:
    """A context manager, within which this worker is known to be alive."""

    def __init__(self, adapter: OptunaAdapter) -> None:
        self.me, self._adapter = uuid.uuid4().hex[:12], adapter
        self._silent: dict[str, tuple[int, int]] = {}  # each one's last beat, and ours since
        self._beats, self._left = 0, threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        _in_this_process.add(self.me)
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._left.set()
        self._heart.join(1)
        _in_this_process.discard(self.me)
        if not isinstance(error, FAILURES):
            with suppress(*FAILURES), uninterrupted():
                self._adapter.store(f"{Attribute.WORKER}:{self.me}", None)

    def beat(self) -> None:
        self._beats += 1
        entry = {"beat": self._beats, "host": _this_host(), "pid": os.getpid()}
        self._adapter.store(f"{Attribute.WORKER}:{self.me}", entry)

    def others(self) -> set[str]:
        """Those that were alive when the study was last read."""
        workers = self._adapter.group(Attribute.WORKER)
        return {name for name in workers.keys() - {self.me} if self._lives(name, workers[name])}

    def forget_the_dead(self) -> None:
        for name in self._adapter.group(Attribute.WORKER).keys() - self.others() - {self.me}:
            self._adapter.set(f"{Attribute.WORKER}:{name}", None)

    def _lives(self, name: str, entry: dict[str, Any]) -> bool:
        if entry["host"] == _this_host() and entry["pid"] == os.getpid():
            return name in _in_this_process
        if entry["host"] == _this_host() and not is_running(entry["pid"]):
            return False
        beat, since = self._silent.get(name, (0, 0))
        return beat != entry["beat"] or since < SILENT_BEATS

    def _keep_beating(self) -> None:
        while not self._left.wait(BEAT_SECONDS):
            try:
                self.beat()
                workers = group_of(self._adapter.stored_now(), Attribute.WORKER)
            except FAILURES:
                self._silent = {}
                continue
            for name, entry in workers.items():
                beat, since = self._silent.get(name, (0, 0))
                self._silent[name] = entry["beat"], since + 1 if beat == entry["beat"] else 0


@functools.cache
def _this_host() -> str:
    """Equal where a process id means the same process."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
