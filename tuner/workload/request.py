"""One generate or chat request."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

Turn = tuple[str, str]  # a role and its text
Spot = tuple[int, int]  # a turn's number, and a place in its text


@dataclass(frozen=True)
class Request:
    prompt: str = field(repr=False)  # the user's last turn
    source: str
    before: tuple[Turn, ...] = field(default=(), repr=False)  # system text, and a chat's history
    chat: bool = False
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # format, think and options
    weight: float = 1.0

    @property
    def turns(self) -> tuple[Turn, ...]:
        return (*self.before, ("user", self.prompt))

    @property
    def text(self) -> str:
        return "\n".join(text for _, text in self.turns)

    @cached_property
    def size(self) -> int:
        """In bytes, which follow tokens across scripts better than characters do."""
        return len(self.text.encode())

    @cached_property
    def sha256(self) -> str:
        """Of all that is sent."""
        plain = not (self.before or self.chat or self.fields)
        content = self.prompt if plain else json.dumps(self.body(), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def body(self) -> dict[str, Any]:
        if self.chat:
            messages = [{"role": role, "content": text} for role, text in self.turns]
            return self.fields | {"messages": messages}
        return self.fields | dict(self.before) | {"prompt": self.prompt}

    def marked(self, spot: Spot, nonce: str) -> "Request":
        """With a nonce at that spot, after which no cache can know it."""
        (number, place), turns = spot, list(self.turns)
        role, text = turns[number]
        turns[number] = role, text[:place] + nonce + text[place:]
        return replace(self, prompt=turns[-1][1], before=tuple(turns[:-1]))

    def opening(self, spot: Spot, ending: str) -> "Request":
        """The same up to that spot, and then as short as can be."""
        number, place = spot
        role, text = self.turns[number]
        turns = [*self.turns[:number], (role, text[:place] + ending)]
        turns += [] if role == "user" else [("user", ending)]
        return replace(self, prompt=turns[-1][1], before=tuple(turns[:-1]))


def end_of_shared_prefix(requests: Sequence[Request]) -> Spot:
    """One request alone shows nothing that the next would have too."""
    distinct = {request.turns for request in requests}
    if len(distinct) < 2:
        return 0, 0
    number, last = 0, min(map(len, distinct)) - 1
    while number < last and len({turns[number] for turns in distinct}) == 1:
        number += 1
    if len({turns[number][0] for turns in distinct}) > 1:
        return number, 0
    common = os.path.commonprefix([turns[number][1] for turns in distinct])  # noqa: RUF071
    # A nonce in the middle of a word would change how the text around it splits.
    whole_words = re.match(r".*\s", common, re.DOTALL)
    return number, whole_words.end() if whole_words else 0
