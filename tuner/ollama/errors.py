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
_UNREADABLE_ANSWER = re.compile(r"error parsing tool call|failed to parse", re.IGNORECASE)
# Ollama and llama.cpp begin an error with words of their own, and quote a text after one of these.
_QUOTING = re.compile(r"""(?<!\w)'|["`={\[<\n]|:\s""")
_ENVELOPE = re.compile(r'\{"error":\{(?:"code":\d+,)?"message":"')  # of llama-server's errors
# None of these has room for a text.
_KNOWN_WORDS = re.compile(
    rf"{OUT_OF_MEMORY.pattern}|{_TOO_LONG.pattern}|server busy"
    r"|signal: (?:killed|aborted|segmentation fault|illegal instruction|bus error|terminated)"
    r"|exit status (?:0x[0-9a-f]{8}|\d{1,3})\b|\bSIG(?:SEGV|ABRT|ILL|BUS|FPE)\b"
    r"|(?:ggml|llama)[\w-]*\.(?:c|cpp|cu|cuh|h|m):\d+|GGML_ASSERT|(?:CUDA|ROCm|HIP) error"
    r"|illegal memory access|Memory access fault|ErrorDeviceLost|failed to decode batch"
    r"|requires flash_attn|does not support (?:tools|thinking|chat|generate|insert|split buffers)",
    re.IGNORECASE,
)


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


class UnreadableAnswer(OllamaError):
    """The model wrote a tool call that Ollama can't parse."""


class BrokeOff(OllamaError):
    """A stream ended without `done`."""

    def __init__(self, message: str, pieces: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.pieces = list(pieces)


def error_for(words: str) -> OllamaError:
    """From a reply or a line of the log."""
    if _UNREADABLE_ANSWER.match(words):  # the answer that it quotes may speak of anything
        return UnreadableAnswer(words)
    if _TOO_LONG.search(words):
        return PromptTooLong(words)
    if "server busy" in words:
        return Busy(words)
    if OUT_OF_MEMORY.search(words):
        return OutOfMemory(words)
    return Killed(words) if KILLED.search(words) else OllamaError(words)


def known_words(line: str) -> str:
    """All that is safe to keep of a line of the log, which may lie in the middle of an answer."""
    return ", ".join(dict.fromkeys(match[0] for match in _KNOWN_WORDS.finditer(line)))


def without_text(words: str) -> str:
    """All that is safe to keep of an error about a request. Too many quote one to list them."""
    words = _ENVELOPE.sub("", words)
    quoting = _QUOTING.search(words)
    start = words[: quoting.start()].strip() if quoting else words
    known = (each for each in known_words(words).split(", ") if each not in start)
    return ": ".join(filter(None, [start, ", ".join(known)])) or "Ollama refused the request"
