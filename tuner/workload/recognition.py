"""Whether a text is a prompt, or requests in JSON."""

import difflib
import re
from enum import IntEnum
from itertools import islice
from typing import Any

from tuner.workload import sharegpt
from tuner.workload.fields import BODY_KEYS, LIST_KEYS, objects
from tuner.workload.json_values import Values
from tuner.workload.routing import route_at

_FIRST_VALUES = 10
_OPENS_JSON = re.compile(r"(?:\s*+(?:#|//|```).*+)*+\s*+\[?\s*+\{")  # perhaps below comments
_KEY = r"""\b(?:{})["'”]?\s*:"""


class Looks(IntEnum):
    PROMPT = 0
    UNCLEAR = 1
    REQUESTS = 2


def looks_of(text: str) -> Looks:
    """The start of a file is enough."""
    if not (opening := _OPENS_JSON.match(text)):
        return Looks.PROMPT
    looks = Looks.PROMPT
    try:
        for value in islice(Values([text]), _FIRST_VALUES):
            if (looks := max(looks, _of_value(value))) is Looks.REQUESTS:
                break
    except ValueError:
        return max(looks, _of_broken(text[opening.end() :]))
    return looks


def _of_broken(text: str) -> Looks:
    def has(names: str) -> bool:
        return bool(re.search(_KEY.format(names), text, re.IGNORECASE))

    is_chat = has("messages|conversations?") and has("role|from")
    starts_with_prompt = re.match(r"\W*prompt\W", text, re.IGNORECASE)
    if is_chat or starts_with_prompt or (has("model") and has("|".join(LIST_KEYS))):
        return Looks.REQUESTS
    return Looks.UNCLEAR if has("prompt") else Looks.PROMPT


def _of_value(value: Any, *, outermost: bool = True) -> Looks:
    if not isinstance(value, dict):
        return Looks.PROMPT
    named = {name.strip().lower(): item for name, item in value.items()}
    if "body" in named and route_at(str(named.get("url"))):
        return Looks.REQUESTS
    looks = _of_body(named)
    if looks is Looks.REQUESTS or not outermost:
        return looks
    for name, item in named.items():
        inner = next(iter(objects(item)), item)
        is_wrapper = name in ("body", "params", "requests")
        if _of_value(inner, outermost=name == "requests") is Looks.REQUESTS:
            if is_wrapper:
                return Looks.REQUESTS
            looks = Looks.UNCLEAR
    return looks


def _of_body(body: dict[str, Any]) -> Looks:
    if any(map(sharegpt.has_speaker, objects(sharegpt.turns_in(body)))):
        return Looks.REQUESTS
    known = len(body.keys() & BODY_KEYS)
    for name, item in body.items():
        key = _list_key_like(name)
        if key and _is_request(key, item, body, known + (name != key)):
            return Looks.REQUESTS
    has_text = any(isinstance(body.get(key), str) for key in ("prompt", "input"))
    return Looks.UNCLEAR if has_text or {"role", "content"} <= body.keys() else Looks.PROMPT


def _list_key_like(name: str) -> str | None:
    """A misspelt one counts, so that it gets its message."""
    if not 4 <= len(name) <= 9:
        return None
    return next(iter(difflib.get_close_matches(name, LIST_KEYS, n=1, cutoff=0.8)), None)


def _is_request(key: str, item: Any, body: dict[str, Any], known: int) -> bool:
    if key != "prompt" and any("role" in map(str.lower, turn) for turn in objects(item)):
        return True
    has_model = isinstance(body.get("model"), str)
    if has_model and key in body:
        return True
    # Without a model, `input` and `messages` are common names in other data too.
    is_mostly_known = 2 * known >= len(body) and isinstance(item, str | list)
    return is_mostly_known and (has_model or key == "prompt" or (key == "input" and known > 1))
