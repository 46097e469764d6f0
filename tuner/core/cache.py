"""The folder where the tuner keeps what it downloads and builds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from tuner.core.files import require_writable
from tuner.core.progress import Progress


def cache_dir() -> Path:
    chosen = os.environ.get("TUNER_CACHE")
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("ollama-tuner")


@contextmanager
def exclusive(progress: Progress) -> Iterator[None]:
    """Hold the cache. Two tuners at once would also spoil each other's timings."""
    require_writable(cache_dir(), "the variable TUNER_CACHE")
    cache_dir().mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(cache_dir() / "tuner.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        progress.warn("Another `tune` is running on this machine. Waiting for it to end.")
        lock.acquire(poll_interval=1)
    try:
        yield
    finally:
        lock.release()
