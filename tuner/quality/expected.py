"""How much of a known answer an answer has right."""

import json
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from tuner.core.comparison import Mark
from tuner.core.errors import BadInput
from tuner.quality.agreement import values_of
from tuner.quality.answers import Answer
from tuner.quality.json_text import as_call, json_in, parsed, shown
from tuner.workload.request import Request

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")  # A leading zero makes it a code, such as 007.
# A spreadsheet writes a number with a currency's sign, with groups of three, or with a comma.
_SPELT_NUMBER = re.compile(
    r"[$€£¥]? ?(?P<whole>-?\d{1,3}(?P<gap>[,.' ])\d{3}((?P=gap)\d{3})*|-?\d+)"
    r"((?!(?P=gap))[.,](?P<part>\d+))?(?P<power>e[+-]?\d{1,3})? ?[$€£¥]?"
)
_TOOLS_NAME = re.compile(r"(\[\d+\]\.)?name")
_MISSING = object()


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
        f"{path} is {'missing' if given is _MISSING else shown(given)}, not {shown(known)}"
        for path, known, given in pairs
        if not _is_same(known, given)
    ]
    is_lost = answer.failed or (mistakes and _calls_other_tool(request, expected, pairs))
    return Mark(0 if is_lost else len(pairs) - len(mistakes), len(pairs), mistakes)


def unpinned(request: Request, answer: Answer) -> set[str]:
    """The names of an answer's values that matter, and that its known answer can't speak for."""
    expected, names = known_answer(request), set(values_of(answer))
    found = set()
    if answer.calls and not _names_tools(request, expected) and mark(request, answer).right:
        found |= {name for name in names if _TOOLS_NAME.fullmatch(name)}
    given = _given(request, answer, expected)
    if isinstance(expected, dict) and isinstance(given, dict):
        if _names_tools(request, expected):
            expected, given = expected["arguments"], given["arguments"]
        for path, text, number in _fields(expected, given, ""):
            # A text such as "12 kg" can never equal the number that the answer has there.
            is_text = isinstance(text, str) and not _NUMBER.fullmatch(_as_number(text))
            if is_text and type(number) in (int, float):
                found |= {n for n in names if _key(n.removeprefix("arguments.")) == _key(path)}
        known, has = ({_key(name) for name in each} for each in (expected, given))
        # The answer lacks a known field and has others, so the two may spell one differently.
        if known - has:
            own = {
                name: _key(re.split(r"[.[]", name.removeprefix("arguments."))[0]) for name in names
            }
            found |= {name for name, key in own.items() if key in has - known}
    return found


def _names_tools(request: Request, expected: Any) -> bool:
    first = expected[0] if isinstance(expected, list) and expected else expected
    return bool(request.tools and as_call(first))


def _calls_other_tool(request: Request, expected: Any, pairs: list[tuple[str, Any, Any]]) -> bool:
    """The right arguments are worth nothing there."""
    names = (pair for path, *pair in pairs if _TOOLS_NAME.fullmatch(path))
    return _names_tools(request, expected) and not all(_is_same(*pair) for pair in names)


def _key(name: str) -> str:
    """A spreadsheet's `Order ID` is the answer's `order_id`."""
    return re.sub(r"[\s_-]", "", name).casefold()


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
    if not _names_tools(request, expected):
        if not calls:
            *others, last = json_in(answer.text).values or [None]
            return [*others, last] if is_list and not isinstance(last, list) else last
        calls = [call["arguments"] for call in calls]
    return calls if is_list or len(calls) != 1 else calls[0]


def _fields(known: Any, given: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """A list within an object is one field, or items that were added would go unseen."""
    if known and isinstance(known, dict):
        alike = {_key(n): part for n, part in given.items()} if isinstance(given, dict) else {}
        for name, item in known.items():
            # A field that should be null may be left out.
            absent = None if item is None else _MISSING
            part = (
                given.get(name, alike.get(_key(name), absent))
                if isinstance(given, dict)
                else _MISSING
            )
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
    if isinstance(known, str) and type(given) in (int, float):
        known = _as_number(known)
    if isinstance(known, dict) and isinstance(given, dict):
        return (
            all(_is_same(*pair) for _, *pair in _fields(known, given, "")) if known else not given
        )
    if isinstance(known, list) and isinstance(given, list):
        return len(known) == len(given) and all(map(_is_same, known, given))
    return given is not _MISSING and _plain(known) == _plain(given)


def _as_number(text: str) -> str:
    """It is spelt as in JSON, if it is one."""
    text = unicodedata.normalize("NFKC", text).strip().lower()
    found = _SPELT_NUMBER.fullmatch(text)
    if not found or _NUMBER.fullmatch(text) or re.match(r"0\d", text):
        return text
    whole = re.sub(r"[^\d-]", "", found["whole"])
    return format(Decimal(f"{whole}.{found['part'] or 0}{found['power'] or ''}"), "f")


def _plain(value: Any) -> str | Decimal:
    text = value if isinstance(value, str) else json.dumps(value)
    text = unicodedata.normalize("NFC", text.strip().casefold())
    return Decimal(text) if _NUMBER.fullmatch(text) else text
