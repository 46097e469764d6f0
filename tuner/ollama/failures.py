"""What Ollama's words say of a failure, in a reply or in its log."""

import re

from tuner.core.outcome import Status

OUT_OF_MEMORY = re.compile(
    r"out.of.memory|cudaMalloc failed|failed to allocate|unable to allocate|cannot be allocated"
    r"|requires more (system )?memory|ErrorOutOfDeviceMemory|signal: killed|bad_alloc",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(r"exceeds the (available )?context (length|size)")


def classify(words: str) -> Status:
    if _TOO_LONG.search(words):
        return Status.TRUNCATED
    if "server busy" in words:
        return Status.REFUSED
    return Status.OUT_OF_MEMORY if OUT_OF_MEMORY.search(words) else Status.CRASHED
