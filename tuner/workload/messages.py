"""Where each route's body keeps its messages, and what a model gets to read of them."""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuner.core.route import Route

Path = tuple[str | int, ...]

IMAGE = "[image "
_SYSTEM_KEYS = {
    Route.GENERATE: "system",
    Route.ANTHROPIC: "system",
    Route.OPENAI_RESPONSES: "instructions",
}
_PROMPT_ROUTES = (Route.GENERATE, Route.OPENAI_COMPLETIONS, Route.OLD_EMBED)
_TEXT_KEYS = ("content", "text", "output")
# What else a template may show. Ids and hints such as cache_control never reach the model.
_OTHER_KEYS = ("thinking", "reasoning", "summary", "tool_calls", "function", "name")
_ARGUMENT_KEYS = ("arguments", "input")
_IMAGE_KEYS = ("images", "image_url", "source", "input_audio")
_ROLES_BY_TYPE = {"function_call": "assistant", "reasoning": "assistant"}


class Turn(NamedTuple):
    role: str
    text: str  # with its tool calls, and a short mark for each image


class Message(NamedTuple):
    turn: Turn
    text_path: Path | None  # to the text that the turn starts with, where it has any
    place: int | None  # in the body's list of messages


def system_key(route: Route) -> str | None:
    """Where the system text stands apart from the messages."""
    return _SYSTEM_KEYS.get(route)


def list_key(route: Route) -> str:
    if route in _PROMPT_ROUTES:
        return "prompt"
    return "input" if route.embeds or route is Route.OPENAI_RESPONSES else "messages"


def messages_of(route: Route, body: dict[str, Any]) -> Iterator[Message]:
    system = system_key(route)
    if system and system in body:
        yield _message("system", body[system], (system,), None)
    key = list_key(route)
    if not isinstance(body[key], list):
        turn, path, _ = _message("user", body[key], (key,), None)
        images = "".join(_image_marks(body.get("images")))
        yield Message(Turn("user", turn.text + body.get("suffix", "") + images), path, None)
        return
    for index, item in enumerate(body[key]):
        yield _message(_role(item), item, (key, index), index)


def text_at(body: Any, path: Path) -> str:
    for step in path:
        body = body[step]
    return str(body)


def with_text(body: Any, path: Path, text: str) -> Any:
    """Only what lies along the path is copied."""
    if not path:
        return text
    copied = body.copy()
    copied[path[0]] = with_text(body[path[0]], path[1:], text)
    return copied


def _role(item: Any) -> str:
    if not isinstance(item, dict):
        return "user"
    role = str(item.get("role") or _ROLES_BY_TYPE.get(str(item.get("type")), "tool")).lower()
    return "system" if role == "developer" else role


def _message(role: str, item: Any, path: Path, index: int | None) -> Message:
    pieces = list(_pieces(item, path))
    first = next((piece for piece in pieces if piece[1] is not None), ("", None))
    texts = [text for text, _ in (first, *(p for p in pieces if p is not first)) if text]
    return Message(Turn(role, "\n".join(texts)), first[1], index)


def _pieces(item: Any, path: Path | None) -> Iterator[tuple[str, Path | None]]:
    """Each with its path, if it is prose that a nonce may go into."""
    if isinstance(item, str):
        yield item, path
    elif isinstance(item, list):
        for index, part in enumerate(item):
            yield from _pieces(part, path and (*path, index))
    elif isinstance(item, dict):
        for key, value in item.items():
            if key in _TEXT_KEYS:
                yield from _pieces(value, path and (*path, key))
        for key in _OTHER_KEYS:
            if key in item:
                yield from _pieces(item[key], None)
        for key in _ARGUMENT_KEYS:
            if key in item:
                yield _as_json(item[key]), None
        for key in _IMAGE_KEYS:
            if key in item:
                yield from ((mark, None) for mark in _image_marks(item[key]))


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _image_marks(images: Any) -> Iterator[str]:
    for image in images if isinstance(images, list) else filter(None, [images]):
        yield f"{IMAGE}{zlib.crc32(_as_json(image).encode()):08x}]"
