"""JSON Lines: on each line, the body of one request to /api/generate or /api/chat."""

import json
import re
from typing import Any

from tuner.core.errors import BadInput
from tuner.workload.bodies import request_from, without_repeats
from tuner.workload.request import Request

SUFFIXES = (".jsonl", ".ndjson")
MAX_NESTING = 64


def read_lines(text: str, label: str, source: str, most: int) -> list[Request]:
    """`label` names the file in messages. Reading ends one request past `most`."""
    requests = []
    number = 1
    counted = 0
    for line in re.finditer(r"\S.*", text):
        number += text.count("\n", counted, line.start())
        counted = line.start()
        try:
            requests.append(request_from(_parsed(line[0]), source))
        except ValueError as error:
            raise BadInput(f"{label}, line {number}: {error}") from None
        if len(requests) > most:
            break
    return requests


def _parsed(line: str) -> Any:
    try:
        value = json.loads(line, object_pairs_hook=without_repeats, parse_constant=_no_number)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON: {error.msg} at column {error.colno}. Write each request as one "
            'object on one line, like {"prompt": "Hello"}.'
        ) from None
    except UnicodeEncodeError:
        raise ValueError("a \\u escape is half of a character. Remove it.") from None
    except RecursionError:
        value = None
    else:
        level = [value]
        for _ in range(MAX_NESTING):
            level = [inner for item in level for inner in _children(item)]
        if not level:
            return value
    raise ValueError(f"it is nested more than {MAX_NESTING} deep. Flatten it.")


def _no_number(word: str) -> None:
    raise ValueError(f"{word} is no number in JSON. Give a number, or leave the key out.")


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
