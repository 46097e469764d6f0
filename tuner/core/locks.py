"""Locks that all tuners on a machine share, whoever runs them. The system frees a dead one's."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from tuner.core.deadline import Deadline
from tuner.core.progress import Progress

PROCESSORS = "processors"
POLL_SECONDS = 0.5


def machine_lock(subject: str) -> filelock.BaseFileLock:
    digest = hashlib.sha256(subject.encode(errors="surrogateescape")).hexdigest()[:16]
    return filelock.FileLock(Path(tempfile.gettempdir(), f"ollama-tuner-{digest}.lock"), mode=0o666)


@contextmanager
def holding(
    lock: filelock.BaseFileLock, deadline: Deadline, before_waiting: Callable[[], None]
) -> Iterator[None]:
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
