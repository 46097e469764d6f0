"""Keeps the user's text out of Optuna's user attributes, which any dashboard serves to anyone.

An attribute that can hold text is stored twice: whole as a system attribute, and with a mark in
each text's place as the user attribute that format 1 names.
"""

import json
from typing import Any

from tuner.storage.schema import PREFIX, Attribute

_ATTRIBUTES = Attribute.MODEL_SOURCE, Attribute.TEXTS, Attribute.DECISION
_TEXT_KEYS = {"prompt", "before", "after", "fields", "value", "text", "stop"}
# It is no string, so a reader that doesn't know it fails, and never takes it for the text.
_MARK = [[f"{PREFIX}withheld"]]


def can_hold_text(name: str) -> bool:
    return name.partition(":")[0] in _ATTRIBUTES


def withheld(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(withheld, value))
    if not isinstance(value, dict):
        return value
    # A key that is a number names a trial's answers.
    return {
        key: _MARK if item and (key in _TEXT_KEYS or key.isdecimal()) else withheld(item)
        for key, item in value.items()
    }


def whole(shown: dict[str, Any], hidden: dict[str, Any]) -> dict[str, Any]:
    """Renaming a study in optuna-dashboard drops the hidden ones. A rerun stores them again."""
    return hidden | {
        name: value
        for name, value in shown.items()
        if name not in hidden
        and not (can_hold_text(name) and json.dumps(_MARK) in json.dumps(value))
    }
