"""The ways in which Ollama fails, and which of them its words describe."""

import re
from collections.abc import Sequence

OUT_OF_MEMORY = re.compile(
    r"out.of.memory|cudaMalloc failed|failed to allocate|unable to allocate|cannot be allocated"
    r"|requires more (system )?memory|OutOf(Device|Host)?Memory|bad_alloc",
    re.IGNORECASE,
)
KILLED = re.compile(r"signal: killed", re.IGNORECASE)
_TOO_LONG = re.compile(r"exceeds the (available )?context (length|size)")


class OllamaError(Exception):
    """The server didn't do what it was asked. Unless a subclass says more, it crashed."""


class TimedOut(OllamaError):
    pass


class PromptTooLong(OllamaError):
    pass


class Busy(OllamaError):
    pass


class OutOfMemory(OllamaError):
    pass


class Killed(OllamaError):
    """Its runner was ended from outside: by a person, or by the kernel for lack of memory."""


class BrokeOff(OllamaError):
    """A stream ended without `done`."""

    def __init__(self, message: str, pieces: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.pieces = list(pieces)


def error_for(words: str) -> OllamaError:
    """From a reply or a line of the log."""
    if _TOO_LONG.search(words):
        return PromptTooLong(words)
    if "server busy" in words:
        return Busy(words)
    if OUT_OF_MEMORY.search(words):
        return OutOfMemory(words)
    return Killed(words) if KILLED.search(words) else OllamaError(words)
