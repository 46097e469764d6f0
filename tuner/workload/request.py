"""One request, as it is sent. Only this file knows where in a body its texts are."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

TURN_TOKENS = 8  # that a template puts around a message, at most


class Route(StrEnum):
    GENERATE = "/api/generate"
    CHAT = "/api/chat"


class Turn(NamedTuple):
    role: str
    text: str


class Spot(NamedTuple):
    """A place in a request's texts."""

    turn: int
    offset: int


START = Spot(0, 0)


@dataclass(frozen=True)
class Request:
    payload: dict[str, Any] = field(repr=False)  # the body, less the model and how to stream
    source: str
    route: Route = Route.GENERATE
    weight: float = 1.0

    def body(self) -> dict[str, Any]:
        """A copy, for the sender to add to."""
        return dict(self.payload)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.payload.get("options", {}))

    @property
    def turns(self) -> tuple[Turn, ...]:
        body = self.payload
        if self.route is Route.CHAT:
            return tuple(Turn(message["role"], message["content"]) for message in body["messages"])
        system = [Turn("system", body["system"])] if "system" in body else []
        return (*system, Turn("user", body["prompt"]))

    @property
    def text(self) -> str:
        return "\n".join(turn.text for turn in self.turns)

    @cached_property
    def size(self) -> int:
        """In bytes, which follow tokens across scripts better than characters do."""
        return len(self.text.encode())

    @cached_property
    def sha256(self) -> str:
        """Of all that is sent. It names stored studies, so it can never change."""
        plain = self.payload.keys() == {"prompt"}
        content = self.payload["prompt"] if plain else json.dumps(self.payload, sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    @property
    def has_system_text(self) -> bool:
        """If so, Ollama leaves out the model's own."""
        return self.turns[0].role == "system"

    @property
    def template_tokens(self) -> int:
        """The most that a template adds to `text`, beyond what it adds to a plain prompt."""
        return TURN_TOKENS * (len(self.turns) - 1)

    def may_lose_turns(self, context: int) -> bool:
        """Ollama drops the first messages of a chat that doesn't fit, and its answer won't tell."""
        return self.route is Route.CHAT and self.size + self.template_tokens > context

    def led_by(self, lead: str) -> "Request":
        """With a paragraph before the user's last words."""
        return self.marked(Spot(len(self.turns) - 1, 0), f"{lead}\n\n")

    def marked(self, spot: Spot, mark: str) -> "Request":
        """With some text put in at that spot."""
        turns = list(self.turns)
        role, text = turns[spot.turn]
        turns[spot.turn] = Turn(role, text[: spot.offset] + mark + text[spot.offset :])
        return self._with_turns(turns)

    def opener(self, spot: Spot, ending: str) -> "Request":
        """The same up to that spot, and then as short as can be."""
        role, text = self.turns[spot.turn]
        turns = [*self.turns[: spot.turn], Turn(role, text[: spot.offset] + ending)]
        if role != "user":
            turns.append(Turn("user", ending))
        return self._with_turns(turns)

    def _with_turns(self, turns: Sequence[Turn]) -> "Request":
        return replace(self, payload=self.payload | texts_of(self.route, turns))


def texts_of(route: Route, turns: Sequence[Turn]) -> dict[str, Any]:
    """The part of a body that holds these turns."""
    if route is Route.CHAT:
        return {"messages": [{"role": turn.role, "content": turn.text} for turn in turns]}
    return {"system" if turn.role == "system" else "prompt": turn.text for turn in turns}
