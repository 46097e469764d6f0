"""The signals that ask the tuner to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"
_STOPS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def _handled_by(handler: object) -> list[int]:
    in_main = threading.current_thread() is threading.main_thread()
    return [number for number in _STOPS if in_main and signal.getsignal(number) is handler]


def treat_all_as_ctrl_c() -> None:
    for number in _handled_by(signal.SIG_DFL):  # one that is ignored, as under nohup, stays so
        signal.signal(number, signal.default_int_handler)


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
