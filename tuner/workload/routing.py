"""Which route a body was written for. A ValueError gives the cause and the fix."""

from collections.abc import Iterator, Sequence
from typing import Any

from tuner.core.route import Route
from tuner.workload.fields import (
    ANTHROPIC,
    EMBEDDING,
    LIST_KEYS,
    MESSAGE_KEYS,
    NATIVE,
    OPENAI,
    RESPONSES,
    SIGNS,
    misspelling,
    objects,
    spelled,
)
from tuner.workload.messages import list_key

Routes = frozenset[Route]

_PARTS = {
    **dict.fromkeys(("image_url", "input_audio"), OPENAI),
    **dict.fromkeys(("image", "tool_use", "tool_result", "thinking", "document"), ANTHROPIC),
}


def route_at(url: str) -> Route | None:
    """Gateways put their own path before Ollama's, and Azure's batch files leave out /v1."""
    path = "/" + url.partition("?")[0].strip().strip("/").lower()
    return next((route for route in Route if path.endswith(route) or route == f"/v1{path}"), None)


def possible_routes(body: dict[str, Any]) -> Routes:
    key = _list_key_in(body)
    # Only a url tells the old route for embeddings from /api/generate.
    routes = frozenset(route for route in Route if list_key(route) == key) - {Route.OLD_EMBED}
    earlier = f"`{key}`"
    for sign, fitting in _signs(body, key):
        if fitting.isdisjoint(routes):
            if not any(list_key(route) == key for route in fitting):
                continue  # no route for such a body knows it
            raise ValueError(f"{earlier} and {sign} belong to different APIs. {_say_url(routes)}")
        if not routes <= fitting:
            routes, earlier = routes & fitting, sign
    return routes


def narrowed(possible: Sequence[Routes]) -> dict[Routes, Routes]:
    """What is left of each, as the bodies of one file follow each other."""
    kinds = set(possible)
    left = {}
    for own in kinds:
        related = [other for other in kinds if other & own]
        certain = frozenset().union(*(other for other in related if len(other) == 1))
        left[own] = own.intersection(*related) or certain or own
    return left


def chosen(routes: Routes) -> Route:
    """Of those that do the same job, Ollama's own comes first, and then OpenAI's."""
    if routes & EMBEDDING and routes & RESPONSES:
        raise ValueError(f"`input` may be text to embed or to answer. {_say_url(routes)}")
    return next(route for route in Route if route in routes)


def _say_url(routes: Routes) -> str:
    first, *others = (route for route in Route if route in routes)
    instead = f", or with {' or '.join(others)}" if others else ""
    return f'Say where it is sent: write it as {{"url": "{first}", "body": {{…}}}}{instead}.'


def _list_key_in(body: dict[str, Any]) -> str:
    keys = [key for key in LIST_KEYS if body.get(key) is not None]
    if len(keys) == 1:
        return keys[0]
    if keys:
        raise ValueError(f"a request has either `{keys[0]}` or `{keys[1]}`. Give one.")
    if "role" in body:
        raise ValueError('this is one message. Put a chat\'s messages in {"messages": […]}.')
    fix = misspelling(body, LIST_KEYS) or " Add one."
    raise ValueError(f"a request has `prompt`, `messages` or `input`.{fix}")


def _signs(body: dict[str, Any], key: str) -> Iterator[tuple[str, Routes]]:
    for name, value in body.items():
        if name in SIGNS and value not in (None, "", [], {}):
            yield f"`{name}`", SIGNS[name]
    if objects(body.get("system")):
        yield "a list in `system`", ANTHROPIC
    if any("input_schema" in tool for tool in objects(body.get("tools"))):
        yield "`input_schema`", ANTHROPIC
    elif any("function" in tool for tool in objects(body.get("tools"))):
        yield "a tool with `function`", NATIVE | OPENAI
    if key == "input" and isinstance(body[key], list):
        yield "the list in `input`", RESPONSES if objects(body[key]) else EMBEDDING
    for message in objects(body.get("messages")):
        yield from _message_signs(spelled(message, MESSAGE_KEYS))


def _message_signs(message: dict[str, Any]) -> Iterator[tuple[str, Routes]]:
    if message.get("images"):
        yield "`images`", NATIVE
    if message.get("role") == "developer":
        yield "the role developer", OPENAI
    for call in objects(message.get("tool_calls")):
        function = call.get("function")
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            yield "`arguments` in quotes", OPENAI
        else:
            yield "`arguments` as an object", NATIVE
    for part in objects(message.get("content")):
        kind = str(part.get("type"))
        yield f"a part of type {kind}", _PARTS.get(kind, OPENAI | ANTHROPIC)
