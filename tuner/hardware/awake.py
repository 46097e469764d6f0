"""Keeping a laptop from its idle sleep, and noticing when a closed lid sends it there."""

import ctypes
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import wakepy


def seconds_awake() -> float:
    """A clock that stops while the machine sleeps. On Windows the monotonic one runs on."""
    if sys.platform == "win32":
        ticks = ctypes.c_ulonglong()
        ctypes.windll.kernel32.QueryUnbiasedInterruptTime(ctypes.byref(ticks))
        return ticks.value / 1e7
    return time.monotonic()


@contextmanager
def awake() -> Iterator[None]:
    """A server has no desktop to ask, and doesn't sleep. The system lets go if we are killed."""
    with ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):
            stack.enter_context(wakepy.keep.running(on_fail="pass"))
        yield
