"""The JSON in an answer, which may have a fence or a few words around it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_OPENING = re.compile(r'\{\s*["}]|\[\s*[{"]|^\[', re.MULTILINE)
_FENCE = re.compile(r"^```\w*\s*|\n?```$")
_LEAD_CHARACTERS, _QUOTED_CHARACTERS = 200, 40


def opens_json(text: str) -> bool:
    return bool(_OPENING.search(text[:_LEAD_CHARACTERS]))


class Found(NamedTuple):
    values: list[Any]  # These are objects and arrays. Nothing after broken JSON counts.
    share: float  # They take up this much of the text.
    is_last: bool  # No words come after them.


def json_in(text: str) -> Found:
    text = _FENCE.sub("", text.strip()).strip()
    values, length, start, end = [], 0, 0, 0
    while opening := _OPENING.search(text, start):
        try:
            value, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            if opening[0] != "[":  # A bare bracket may begin a line of prose.
                break
            start = opening.end()
        else:
            values.append(value)
            length, start = length + end - opening.start(), end
    return Found(values, length / max(len(text), 1), bool(values) and end == len(text))


def parsed(text: str) -> Any:
    """None unless the whole text is one object or array."""
    found = json_in(text)
    return found.values[0] if found.share == 1 and len(found.values) == 1 else None


def as_call(value: Any) -> dict[str, Any] | None:
    """A tool call's name and arguments, from any of the shapes in which the APIs write one."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or "name" not in value or "arguments" not in value:
        return None
    arguments = value["arguments"]
    if isinstance(arguments, str):
        arguments = parsed(arguments) or {}
    return {"name": value["name"], "arguments": arguments}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if value and isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{path}.{name}".removeprefix("."))
    elif value and isinstance(value, list):
        for place, item in enumerate(value):
            yield from leaves(item, f"{path}[{place}]")
    else:
        is_whole = isinstance(value, float) and value.is_integer()
        yield path, json.dumps(int(value) if is_whole else value, ensure_ascii=False)


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text[:_QUOTED_CHARACTERS] + "…" * (len(text) > _QUOTED_CHARACTERS)
