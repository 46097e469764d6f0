"""How much of a known answer an answer has right."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from tuner.core.errors import BadInput
from tuner.quality.answers import Answer
from tuner.quality.json_text import as_call, json_in, parsed
from tuner.workload.request import Request

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")  # A leading zero makes it a code, such as 007.
_QUOTED_CHARACTERS = 40
_MISSING = object()


@dataclass(frozen=True)
class Mark:
    right: int = 0
    of: int = 0
    mistakes: list[str] = field(default_factory=list, repr=False)  # These hold the user's text.


def known_answer(request: Request) -> Any:
    """What `expected` means: an object, a list or a text."""
    expected = request.expected
    if isinstance(expected, str):
        if (value := parsed(text := expected.strip())) is not None:
            return _as_calls(request, value)
        if text.startswith("{") and text.endswith("}") and ":" in text:
            raise BadInput(
                f"{request.origin}: `expected` looks like JSON, but isn't valid. Write it with "
                'double quotes, like {"action": "refund"}.'
            )
    if isinstance(expected, list) and not (expected and all(isinstance(e, dict) for e in expected)):
        raise BadInput(
            f"{request.origin}: the list in `expected` may be the answer, or answers to choose "
            'from. Write the first as text, like "[1, 2]". For the second, give a --check.'
        )
    if expected == {}:
        raise BadInput(f"{request.origin}: `expected` has no field. Add one, or leave it out.")
    return _as_calls(request, expected)


def mark(request: Request, answer: Answer) -> Mark:
    expected = known_answer(request)
    if isinstance(expected, dict | list):
        pairs = list(_fields(expected, _given(request, answer, expected), ""))
    else:
        named = answer.calls[0]["name"] if len(answer.calls) == 1 else answer.text
        pairs = [("the answer", expected, _MISSING if answer.cut_at else named)]
    mistakes = [
        f"{path} is {shown(given)}, not {shown(known)}"
        for path, known, given in pairs
        if not _is_same(known, given)
    ]
    return Mark(len(pairs) - len(mistakes), len(pairs), mistakes)


def _as_calls(request: Request, value: Any) -> Any:
    if not request.tools:
        return value
    listed = value.get("tool_calls", [value]) if isinstance(value, dict) else value
    calls = list(map(as_call, listed)) if isinstance(listed, list) else []
    if not calls or not all(calls):
        return value
    return calls if len(calls) > 1 else calls[0]


def _given(request: Request, answer: Answer, expected: Any) -> Any:
    """A call that Ollama hands on as plain text is none for the application."""
    is_list = isinstance(expected, list)
    calls: list[Any] = list(map(as_call, answer.calls))
    if not (request.tools and as_call(expected[0] if is_list and expected else expected)):
        if not calls:
            *others, last = json_in(answer.text).values or [None]
            return [*others, last] if is_list and not isinstance(last, list) else last
        calls = [call["arguments"] for call in calls]
    return calls if is_list or len(calls) != 1 else calls[0]


def _fields(known: Any, given: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """A list within an object is one field, or items that were added would go unseen."""
    if known and isinstance(known, dict):
        for name, item in known.items():
            # A field that should be null may be left out.
            absent = None if item is None else _MISSING
            part = given.get(name, absent) if isinstance(given, dict) else _MISSING
            yield from _fields(item, part, f"{path}.{name}".removeprefix("."))
    elif known and isinstance(known, list) and not path:
        is_as_long = isinstance(given, list) and len(given) == len(known)
        for place, item in enumerate(known):
            yield from _fields(item, given[place] if is_as_long else _MISSING, f"[{place}]")
    else:
        yield path or "the answer", known, given if given is not None or path else _MISSING


def _is_same(known: Any, given: Any) -> bool:
    if isinstance(known, str) and isinstance(given, dict | list):  # A table's cell is always text.
        known = parsed(known)
    if isinstance(known, dict) and isinstance(given, dict):
        return (
            all(_is_same(*pair) for _, *pair in _fields(known, given, "")) if known else not given
        )
    if isinstance(known, list) and isinstance(given, list):
        return len(known) == len(given) and all(map(_is_same, known, given))
    return given is not _MISSING and _plain(known) == _plain(given)


def _plain(value: Any) -> str | Decimal:
    text = value if isinstance(value, str) else json.dumps(value)
    text = unicodedata.normalize("NFC", text.strip().casefold())
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def shown(value: Any) -> str:
    if value is _MISSING:
        return "missing"
    text = json.dumps(value, ensure_ascii=False)
    return text[:_QUOTED_CHARACTERS] + "…" * (len(text) > _QUOTED_CHARACTERS)
