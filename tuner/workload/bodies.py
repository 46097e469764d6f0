"""From a JSON value to a request. A ValueError gives the cause and the fix."""

from typing import Any

from tuner.core.errors import did_you_mean
from tuner.core.route import Route
from tuner.core.units import parse_count, parse_switch
from tuner.knobs import KNOBS, Place
from tuner.workload.messages import Turn
from tuner.workload.request import Request, texts_of

_READ = ("prompt", "system", "messages", "format", "think", "options", "weight")
_NOT_NEEDED = ("model", "stream", "keep_alive", "id")
_NOT_TUNED = ("images", "tools", "tool_calls", "suffix", "template", "raw", "context")
_ROLES = ("system", "user", "assistant", "tool")
_SWITCHES = {name for name, row in KNOBS.items() if row.place is Place.REQUEST and row.type is bool}
_EFFORTS = ("low", "medium", "high")


def request_from(value: Any, source: str) -> Request:
    """Spellings that mean the same give the same body, and so the same hash."""
    line = _keys(value, "a request", _READ, _NOT_NEEDED)
    if ("prompt" in line) == ("messages" in line):
        raise ValueError("a request has either `prompt` or `messages`. Give one.")
    route = Route.CHAT if "messages" in line else Route.GENERATE
    system = _text(line, "system")
    turns = [Turn("system", system)] if system else []
    if route is Route.CHAT:
        turns += _messages(line["messages"])
    else:
        turns.append(Turn("user", _text(line, "prompt")))
    if turns[-1].role != "user" or not turns[-1].text.strip():
        raise ValueError("a request must end with some text from the user. Add it.")
    return Request(_fields(line) | texts_of(route, turns), source, route, _weight(line))


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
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
    found = without_repeats([(name.strip().lower(), item) for name, item in value.items()])
    for name, item in found.items():
        if name in _NOT_TUNED and item:
            raise ValueError(f"requests with {name} can't be tuned. Leave it out.")
        if name not in (*read, *unread, *_NOT_TUNED):
            raise ValueError(
                f"unknown key {name!r}.{did_you_mean(name, read)} The keys are {', '.join(read)}."
            )
    return {name: item for name, item in found.items() if name in read and item is not None}


def _messages(listed: Any) -> list[Turn]:
    if not isinstance(listed, list) or not listed:
        raise ValueError('`messages` is a list like [{"role": "user", "content": "Hello"}].')
    turns = []
    for item in listed:
        message = _keys(item, "a message", ("role", "content"), ("thinking", "name", "tool_name"))
        if (role := _text(message, "role").strip().lower()) not in _ROLES:
            raise ValueError(f"a message's role is one of {', '.join(_ROLES)}, not {role!r}.")
        turns.append(Turn(role, _text(message, "content")))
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
        named = without_repeats([(name.lower(), item) for name, item in options.items()])
        fields["options"] = {n: _option(n, item) for n, item in named.items() if item is not None}
    return fields


def _option(name: str, value: Any) -> Any:
    if name != "stop" and isinstance(value, str):
        value = parse_switch(value) if name in _SWITCHES else parse_count(value)
    if name != "stop" and not isinstance(value, int | float):
        raise ValueError(f"the option {name} takes a number, without quotes.")
    # Some programs write every number with a point.
    return int(value) if name in KNOBS and isinstance(value, float) and value % 1 == 0 else value


def _weight(line: dict[str, Any]) -> float:
    weight = line.get("weight", 1)
    if type(weight) not in (int, float) or not 1e-9 <= weight <= 1e12:
        raise ValueError("`weight` is a number above 0, without quotes: how often it is sent.")
    return float(weight)
