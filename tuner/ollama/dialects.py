"""Ollama's other routes, spoken to as if they were /api/chat.

A call is always written with native `options`, and names any other route under `ROUTE`. What
comes back is turned into native chunks.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tuner.core.route import ROUTE, Route
from tuner.ollama.errors import OllamaError

Chunk = dict[str, Any]

CALLS = "_calls"  # A chunk has parts of tool calls under this key: names, arguments or both.
_STOP_KEYS = {
    Route.OPENAI_CHAT: "stop",
    Route.OPENAI_COMPLETIONS: "stop",
    Route.ANTHROPIC: "stop_sequences",
}
_OPENAI_CHAT_ROUTES = (Route.OPENAI_CHAT, Route.OPENAI_COMPLETIONS)


def route_of(body: Mapping[str, Any]) -> Route:
    return Route(body.get(ROUTE) or (Route.CHAT if "messages" in body else Route.GENERATE))


def on_the_wire(body: Mapping[str, Any]) -> dict[str, Any]:
    route = route_of(body)
    sent = {name: value for name, value in body.items() if name != ROUTE}
    if route.is_native:
        return sent
    options = sent.pop("options", {})
    for native in ("truncate", "think"):
        sent.pop(native, None)
    if route.embeds:
        return sent | {"encoding_format": "float"}
    if "num_predict" in options:
        sent.pop("max_completion_tokens", None)
        sent[route.answer_limit_key] = options["num_predict"]
    if "temperature" in options:
        sent["temperature"] = options["temperature"]
    if "stop" in options and route in _STOP_KEYS:
        sent[_STOP_KEYS[route]] = options["stop"]
    if route in _OPENAI_CHAT_ROUTES:
        sent.setdefault("seed", options.get("seed"))
        sent["stream_options"] = {"include_usage": True}
    return sent | {"stream": True}


def native_chunks(route: Route, line: bytes) -> Iterator[Chunk]:
    """What one line of an answer holds."""
    if route in (Route.CHAT, Route.GENERATE):
        yield json.loads(line)
        return
    if line.startswith(b"404"):
        raise OllamaError(f"this Ollama has no {route}, so it must be upgraded")
    data = line.removeprefix(b"data:").strip()
    if not data or data == b"[DONE]" or line.startswith((b"event:", b":")):
        return
    event = json.loads(data)
    if error := event.get("error") or event.get("response", {}).get("error"):
        yield {"error": error.get("message", error) if isinstance(error, dict) else error}
    elif route.embeds:
        yield _embedded(event)
    elif route is Route.ANTHROPIC:
        yield from _from_anthropic(event)
    elif route is Route.OPENAI_RESPONSES:
        yield from _from_responses(event)
    else:
        yield from _from_openai(event)


def calls_in(chunks: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each tool call's name and arguments. Ollama sends a call's arguments in one piece."""
    calls: list[dict[str, Any]] = []
    for chunk in chunks:
        native = chunk.get("message", {}).get("tool_calls") or []
        for part in (*(call["function"] for call in native), *chunk.get(CALLS, ())):
            if "name" in part or not calls:
                calls.append({"name": part.get("name"), "arguments": {}})
            calls[-1]["arguments"] = part.get("arguments") or {}
    return calls


def _from_openai(event: Chunk) -> Iterator[Chunk]:
    for choice in event.get("choices") or []:
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        calls = [call["function"] for call in delta.get("tool_calls") or []]
        if text or calls or delta.get("reasoning"):
            said = _said(text + "".join(map(json.dumps, calls)), delta.get("reasoning") or "")
            yield said | {CALLS: calls}
    if (usage := event.get("usage")) and not event.get("choices"):
        yield _done(usage["prompt_tokens"], usage["completion_tokens"])


def _from_responses(event: Chunk) -> Iterator[Chunk]:
    kind = event.get("type", "")
    if kind == "response.output_item.added" and event["item"].get("type") == "function_call":
        yield _said() | {CALLS: [{"name": event["item"]["name"]}]}
    elif kind == "response.function_call_arguments.delta":
        yield _said(event["delta"]) | {CALLS: [{"arguments": event["delta"]}]}
    elif kind.endswith(".delta"):
        yield _said(thinking=event["delta"]) if "reasoning" in kind else _said(event["delta"])
    elif kind in ("response.completed", "response.incomplete"):
        usage = event["response"]["usage"]
        yield _done(usage["input_tokens"], usage["output_tokens"])


def _from_anthropic(event: Chunk) -> Iterator[Chunk]:
    if (block := event.get("content_block", {})).get("type") == "tool_use":
        yield _said() | {CALLS: [{"name": block["name"]}]}
    elif arguments := event.get("delta", {}).get("partial_json"):
        yield _said(arguments) | {CALLS: [{"arguments": arguments}]}
    elif event.get("type") == "content_block_delta":
        yield _said(event["delta"].get("text", ""), event["delta"].get("thinking", ""))
    elif event.get("type") == "message_delta":
        usage = event["usage"]
        cached = usage.get("cache_read_input_tokens") or 0  # counted apart in this dialect
        yield _done(usage.get("input_tokens", 0) + cached, usage["output_tokens"])


def _embedded(event: Chunk) -> Chunk:
    """It counts as an answer of one token. The oldest route doesn't count its prompt."""
    rows = [row["embedding"] for row in event.get("data", [])]
    vectors = event.get("embeddings") or rows or [event.get("embedding", [])]
    tokens = event.get("prompt_eval_count") or event.get("usage", {}).get("prompt_tokens")
    return _done(tokens or 1, 1) | {"embeddings": vectors}


def _said(text: str = "", thinking: str = "") -> Chunk:
    return {"message": {"content": text, "thinking": thinking}}


def _done(prompt_tokens: int, answer_tokens: int) -> Chunk:
    return {"done": True, "prompt_eval_count": prompt_tokens, "eval_count": answer_tokens}
