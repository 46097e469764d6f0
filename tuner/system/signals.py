"""The signals that ask the tuner to stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.25

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"
_STOPS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def _handled_by(handler: object) -> list[int]:
    in_main = threading.current_thread() is threading.main_thread()
    return [number for number in _STOPS if in_main and signal.getsignal(number) is handler]


def treat_all_as_ctrl_c() -> None:
    for number in _handled_by(signal.SIG_DFL):  # one that is ignored, as under nohup, stays so
        signal.signal(number, signal.default_int_handler)


def interruptibly(wait: Callable[[float], T], seconds: float, late: type[Exception]) -> T:
    """`wait(seconds)`, in slices. Windows holds Ctrl-C back while a socket or a lock waits."""
    ends = time.monotonic() + seconds
    while seconds > SLICE_SECONDS:
        with suppress(late):
            return wait(SLICE_SECONDS)
        seconds = ends - time.monotonic()
    return wait(max(seconds, 0.001))  # with 0, a socket fails in another way


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put Ctrl-C off until the block ends. A transaction that it cuts keeps the database locked."""
    numbers, received = _handled_by(signal.default_int_handler), []
    for number in numbers:
        signal.signal(number, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        if received:
            raise KeyboardInterrupt
