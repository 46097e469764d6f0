"""JSON Lines: on each line, the body of one request to /api/generate or /api/chat."""

import json
import re
from typing import Any

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.knobs import KNOBS
from tuner.core.units import parse_count, parse_switch
from tuner.workload.request import Request, Turn

SUFFIXES = (".jsonl", ".ndjson")
MOST_NESTING = 64
_READ = ("prompt", "system", "messages", "format", "think", "options", "weight")
_NOT_NEEDED = ("model", "stream", "keep_alive", "id")
_NOT_TUNED = ("images", "tools", "tool_calls", "suffix", "template", "raw", "context")
_ROLES = ("system", "user", "assistant", "tool")
_EFFORTS = ("low", "medium", "high")


def read_lines(text: str, label: str, source: str, most: int) -> list[Request]:
    """`label` names the file in messages. Reading ends one request past `most`."""
    requests, number, counted = [], 1, 0
    for line in re.finditer(r"\S.*", text):
        number, counted = number + text.count("\n", counted, line.start()), line.start()
        try:
            requests.append(_request(_parsed(line[0]), source))
        except ValueError as error:
            raise BadInput(f"{label}, line {number}: {error}") from None
        if len(requests) > most:
            break
    return requests


def _parsed(line: str) -> Any:
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats, parse_constant=_no_number)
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
        for _ in range(MOST_NESTING):
            level = [inner for item in level for inner in _children(item)]
        if not level:
            return value
    raise ValueError(f"it is nested more than {MOST_NESTING} deep. Flatten it.")


def _no_number(word: str) -> None:
    raise ValueError(f"{word} is no number in JSON. Give a number, or leave the key out.")


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} is set twice. Keep one.")
        found[name] = value
    return found


def _keys(value: Any, what: str, read: tuple[str, ...], unread: tuple[str, ...]) -> dict[str, Any]:
    """In any letter case, as Ollama reads them. Null counts as left out."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} is an object with keys such as {', '.join(read[:3])}.")
    found = _without_repeats([(name.strip().lower(), item) for name, item in value.items()])
    for name, item in found.items():
        if name in _NOT_TUNED and item:
            raise ValueError(f"requests with {name} can't be tuned. Leave it out.")
        if name not in (*read, *unread, *_NOT_TUNED):
            raise ValueError(
                f"unknown key {name!r}.{did_you_mean(name, read)} The keys are {', '.join(read)}."
            )
    return {name: item for name, item in found.items() if name in read and item is not None}


def _request(value: Any, source: str) -> Request:
    line = _keys(value, "a request", _READ, _NOT_NEEDED)
    if ("prompt" in line) == ("messages" in line):
        raise ValueError("a request has either `prompt` or `messages`. Give one.")
    turns = [("system", _text(line, "system"))] if line.get("system", "") != "" else []
    turns += (
        _messages(line["messages"]) if "messages" in line else [("user", _text(line, "prompt"))]
    )
    if turns[-1][0] != "user" or not turns[-1][1].strip():
        raise ValueError("a request must end with some text from the user. Add it.")
    chat = "messages" in line
    return Request(turns[-1][1], source, tuple(turns[:-1]), chat, _fields(line), _weight(line))


def _messages(listed: Any) -> list[Turn]:
    if not isinstance(listed, list) or not listed:
        raise ValueError('`messages` is a list like [{"role": "user", "content": "Hello"}].')
    turns = []
    for item in listed:
        message = _keys(item, "a message", ("role", "content"), ("thinking", "name", "tool_name"))
        if (role := _text(message, "role").strip().lower()) not in _ROLES:
            raise ValueError(f"a message's role is one of {', '.join(_ROLES)}, not {role!r}.")
        turns.append((role, _text(message, "content")))
    return turns


def _text(holder: dict[str, Any], name: str) -> str:
    if not isinstance(text := holder.get(name, ""), str):
        raise ValueError(f"`{name}` takes text. Put it in quotes.")
    return text


def _fields(line: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if form := line.get("format"):
        if not isinstance(form, dict) and str(form).lower() != "json":
            raise ValueError('`format` is "json" or a JSON schema.')
        fields["format"] = form if isinstance(form, dict) else "json"
    if "think" in line:
        word = str(line["think"]).lower()
        if (think := word if word in _EFFORTS else parse_switch(word)) is None:
            raise ValueError('`think` is true, false, "low", "medium" or "high".')
        fields["think"] = think
    if options := line.get("options"):
        if not isinstance(options, dict):
            raise ValueError('`options` is an object like {"temperature": 0}.')
        named = _without_repeats([(name.lower(), item) for name, item in options.items()])
        fields["options"] = {n: _option(n, item) for n, item in named.items() if item is not None}
    return fields


def _option(name: str, value: Any) -> Any:
    if name != "stop" and isinstance(value, str):
        value = parse_switch(value) if name == "use_mmap" else parse_count(value)
    if name != "stop" and not isinstance(value, int | float):
        raise ValueError(f"the option {name} takes a number, without quotes.")
    # Some programs write every number with a point.
    return int(value) if name in KNOBS and isinstance(value, float) and value % 1 == 0 else value


def _weight(line: dict[str, Any]) -> float:
    weight = line.get("weight", 1)
    if type(weight) not in (int, float) or not 1e-9 <= weight <= 1e12:
        raise ValueError("`weight` is a number above 0, without quotes: how often it is sent.")
    return float(weight)
