"""Locks that all tuners on a machine share, whoever runs them. The system frees a dead one's."""

import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from tuner.core.deadline import Deadline
from tuner.core.progress import Progress

PROCESSORS = "processors"
POLL_SECONDS = 0.5


class _FolderLock:
    """filelock refuses another account's file. A folder can be locked by all who can read it."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, -1

    def acquire(self, timeout: float, poll_interval: float = 0.05) -> None:
        import fcntl

        with suppress(FileExistsError):
            self._path.mkdir()
            self._path.chmod(0o755)  # whatever the umask
        patience = time.monotonic() + timeout
        with ExitStack() as unless_locked:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            unless_locked.callback(os.close, descriptor)
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() >= patience:
                    raise filelock.Timeout(str(self._path))
                time.sleep(poll_interval)
            self._descriptor = descriptor
            unless_locked.pop_all()

    def release(self) -> None:
        os.close(self._descriptor)


Lock = _FolderLock | filelock.BaseFileLock


def machine_lock(subject: str) -> Lock:
    digest = hashlib.sha256(subject.encode(errors="surrogateescape")).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"ollama-tuner-{digest}.lock")
    # On Windows each account has a temporary folder of its own.
    return filelock.FileLock(path) if sys.platform == "win32" else _FolderLock(path)


@contextmanager
def holding(lock: Lock, deadline: Deadline, before_waiting: Callable[[], None]) -> Iterator[None]:
    seconds = 0.0
    while True:
        try:
            lock.acquire(timeout=seconds)
            break
        except filelock.Timeout:
            if not seconds:
                before_waiting()
            seconds = deadline.cap(POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def alone_on(
    devices: Iterable[str],
    progress: Progress,
    deadline: Deadline,
    before_waiting: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Two tuners on one device would spoil each other's timings."""

    def wait() -> None:
        progress.warn(f"Another `tune` is timing on the same {device}. Waiting for it to end.")
        before_waiting()

    with ExitStack() as stack:
        for device in sorted(set(devices)):  # in one order, so that no two wait for each other
            stack.enter_context(holding(machine_lock(device), deadline, wait))
        yield
