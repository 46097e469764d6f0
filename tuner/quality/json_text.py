"""The JSON in an answer, which may have a fence or a few words around it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_OPENING = re.compile(r'\{\s*["}]|\[\s*[{"]|^[ \t]*\[', re.MULTILINE)
_LEAD_CHARACTERS = 200


def opens_json(text: str) -> bool:
    return bool(_OPENING.search(text[:_LEAD_CHARACTERS]))


def json_in(text: str) -> tuple[Any, int]:
    """The first object or array, and its length in characters. Broken JSON gives None."""
    if opening := _OPENING.search(text):
        rest = text[opening.start() :].lstrip()
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(rest)
    return None, 0


def as_call(value: Any) -> dict[str, Any] | None:
    """A tool call's name and arguments, from any of the shapes in which the APIs write one."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or "name" not in value or "arguments" not in value:
        return None
    arguments = value["arguments"]
    if isinstance(arguments, str):
        arguments = json_in(arguments)[0] or {}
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
