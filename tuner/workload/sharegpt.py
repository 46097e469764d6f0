"""ShareGPT's conversations, as the requests that a chat application would have sent."""

from collections.abc import Iterator
from typing import Any

from tuner.core.route import Route
from tuner.workload.bodies import weight
from tuner.workload.fields import objects, spelled
from tuner.workload.request import Request

_KEYS = ("conversations", "conversation", "system", "weight")
_TURN_KEYS = ("from", "value", "role", "content")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}


def turns_in(value: dict[str, Any]) -> list[Any] | None:
    """None unless this is a conversation."""
    if turns := objects(value.get("messages")):
        return value["messages"] if {"from", "value"} <= turns[0].keys() else None
    named = spelled(value, _KEYS)
    listed = named.get("conversations", named.get("conversation"))
    return listed if isinstance(listed, list) and (listed or "prompt" not in value) else None


def has_speaker(turn: dict[str, Any]) -> bool:
    named = spelled(turn, _TURN_KEYS)
    return "role" in named or str(named.get("from")).strip().lower() in _ROLES


def requests_in(value: dict[str, Any], source: str) -> Iterator[Request]:
    """One for each human turn, with all that came before it."""
    named = spelled(value, _KEYS)
    system = [{"from": "system", "value": named["system"]}] if named.get("system") else []
    history = []
    for turn in [*system, *(turns_in(value) or [])]:
        message = _message(turn)
        history.append(message)
        if message["role"] == "user" and message["content"].strip():
            yield Request({"messages": history.copy()}, source, Route.CHAT, weight(named))


def _message(turn: Any) -> dict[str, str]:
    named = spelled(turn, _TURN_KEYS) if isinstance(turn, dict) else {}
    speaker, text = named.get("from", named.get("role")), named.get("value", named.get("content"))
    if not isinstance(speaker, str) or not isinstance(text, str):
        raise ValueError('write each turn of a conversation like {"from": "human", "value": "Hi"}.')
    if (role := _ROLES.get(speaker.strip().lower())) is None:
        raise ValueError(f"a turn is from human, gpt, system or tool, not {speaker!r}. Rename it.")
    return {"role": role, "content": text}
