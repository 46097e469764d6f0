"""Where two configurations' answers differ."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from tuner.core.comparison import Comparison, Difference
from tuner.quality.answers import Answer

QUOTED_BEFORE, QUOTED_AFTER = 15, 30  # characters around the first difference


def compare(before: Sequence[Answer], after: Sequence[Answer]) -> Comparison:
    pairs = enumerate(zip(before, after, strict=True), 1)
    found = [difference for number, pair in pairs if (difference := _difference(number, *pair))]
    limits = [answer.cut_at for answer in (*before, *after) if answer.cut_at]
    return Comparison(len(before), found, min(limits, default=None))


def _difference(number: int, before: Answer, after: Answer) -> Difference | None:
    texts = [before.text, after.text]
    if before.cut_at or after.cut_at:  # then the thoughts may be all that there is
        texts = [before.thoughts + before.text, after.thoughts + after.text]
    if texts[0] == texts[1]:
        return None
    same = next(n for n, (a, b) in enumerate(zip_longest(*texts)) if a != b)
    old, new = (_excerpt(text, same) for text in texts)
    fields = _changed_fields(before.text, after.text)
    return Difference(number, same, None if fields is None else len(fields), fields or [], old, new)


def _excerpt(text: str, place: int) -> str:
    start, end = max(place - QUOTED_BEFORE, 0), place + QUOTED_AFTER
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


def _changed_fields(*texts: str) -> list[str] | None:
    """None unless both answers are structured."""
    before, after = (dict(_leaves(_structure(text), "")) for text in texts)
    if "" in before or "" in after:
        return None
    return [path for path in before | after if before.get(path) != after.get(path)]


def _structure(text: str) -> Any:
    """The JSON that ends an answer. Several tool calls stand one after another."""
    start = min((place for place in map(text.find, "{[") if place >= 0), default=len(text))
    rest, values = text[start:].strip().removesuffix("```"), []
    try:
        while rest := rest.lstrip():
            value, end = json.JSONDecoder().raw_decode(rest)
            values.append(value)
            rest = rest[end:]
    except (ValueError, RecursionError):
        return None
    return values[0] if len(values) == 1 else values or None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and path.endswith("arguments"):  # OpenAI's are JSON in a string
        with suppress(ValueError):
            value = json.loads(value)
    if value and isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{path}.{name}".removeprefix("."))
    elif value and isinstance(value, list):
        for place, item in enumerate(value):
            yield from _leaves(item, f"{path}[{place}]")
    else:
        yield path, json.dumps(value)
