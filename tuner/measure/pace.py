"""Feeling how slow someone's server is, with requests too small to hold it for long.

A batch of prompt runs to its end even if the client leaves, so no prompt is sent before
smaller ones have shown that it will be read in time.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.core.deadline import Deadline
from tuner.core.outcome import Status, TrialFailed
from tuner.ollama.client import Client

BYTES_PER_TOKEN = 3.0  # on the low side for prose, about right for code
PILOT_TOKENS = 4
SLOW_TOKEN_SECONDS = 1.0  # one such token tells enough
_TOKENS_TO_COUNT_BY = 64  # fewer say little about how a text splits


@dataclass(frozen=True)
class Streamed:
    """An answer, which may have been cut short."""

    arrivals: list[float] = field(default_factory=list)
    thinking_until: float = 0.0
    thinking_chunks: int = 0
    last: dict[str, Any] = field(default_factory=dict, repr=False)  # empty if it was

    def seconds(self, part: str) -> float:
        return float(self.last.get(f"{part}_duration", 0) / 1e9)

    @property
    def tokens(self) -> int:
        return int(self.last.get("eval_count", len(self.arrivals)))

    @property
    def first_token(self) -> float:
        # A parser of thinking can hold the first tokens back, but not the server's own clock.
        return min(self.arrivals[0], self.arrivals[-1] - self.seconds("eval"))

    @property
    def token_seconds(self) -> float:
        return (self.arrivals[-1] - self.first_token) / max(self.tokens - 1, 1)

    @property
    def queue(self) -> float:
        """The time before the first token that the server spent neither loading nor reading."""
        if not self.last:
            return 0.0
        # The client's clock includes the network, and the server's the sampling.
        waited = min(self.first_token, self.seconds("total") - self.seconds("eval"))
        return max(waited - self.seconds("load") - self.seconds("prompt_eval"), 0.0)


@dataclass(frozen=True)
class Pace:
    token_seconds: float
    prompt_token_seconds: float  # an upper bound, as longer prompts are read more efficiently
    queue: float
    bytes_per_token: float = BYTES_PER_TOKEN

    def tokens_in(self, text: str) -> int:
        return round(len(text.encode()) / self.bytes_per_token) + 1


def listen(
    client: Client, body: Mapping[str, Any], seconds: float, longest_gap: float = math.inf
) -> Streamed:
    """What has arrived when the answer ends, the time is up, or a token has been too slow."""
    arrivals: list[float] = []
    until, thoughts, last = 0.0, 0, {}
    tagged = False  # before 0.9 thinking comes in the answer itself
    try:
        for at, chunk in client.stream(body, seconds):
            piece = chunk.get("response", "")
            tagged |= not arrivals and piece.startswith("<think>")
            arrivals.append(at)
            if tagged or chunk.get("thinking"):
                until, thoughts = at, thoughts + 1
            tagged &= "</think>" not in piece
            last = chunk if chunk.get("done") else {}
            if len(arrivals) > 1 and at - arrivals[-2] > longest_gap:
                break
    except TrialFailed as failure:
        if failure.status is not Status.TIMED_OUT:
            raise
    return Streamed(arrivals, until, thoughts, last)


def pilot(client: Client, call: Mapping[str, Any], seconds: float) -> Pace | None:
    """A few tokens from the loaded model. None if not even one comes."""
    heard = listen(client, _raw(call, "1, 2,", PILOT_TOKENS), seconds, SLOW_TOKEN_SECONDS)
    if not heard.arrivals:
        return None
    alone = heard.seconds("prompt_eval") or heard.first_token
    token = heard.token_seconds if heard.tokens > 1 else alone
    return Pace(token, token, heard.queue)


def feel_prompt(
    client: Client,
    call: Mapping[str, Any],
    pace: Pace,
    text: str,
    most_tokens: int,
    allowed: float,
    budget: Deadline,
) -> Pace:
    """Send ever more of a text, until it is clear whether it can be read in `allowed` seconds."""
    sent = 1
    while (tokens := min(pace.tokens_in(text), most_tokens)) * pace.prompt_token_seconds > allowed:
        step = min(budget.left / 3, allowed)
        size = min(int(step / pace.prompt_token_seconds), tokens, 8 * max(sent, 4))
        if size < 2 * sent:
            break
        piece = text.encode()[: round(size * pace.bytes_per_token)].decode(errors="ignore")
        heard = listen(client, _raw(call, nonce() + piece, 1), budget.left)
        read = heard.last.get("prompt_eval_count", 0)
        if not read:
            break
        pace = replace(pace, prompt_token_seconds=heard.seconds("prompt_eval") / read)
        if _TOKENS_TO_COUNT_BY <= read < most_tokens - 1:
            pace = replace(pace, bytes_per_token=len(piece.encode()) / read)
        sent = size
    return pace


def nonce() -> str:
    """Keeps the prefix cache from making a second diagnosis look better than the first."""
    return f"{random.randrange(1000, 10000)}\n"


def _raw(call: Mapping[str, Any], prompt: str, tokens: int) -> dict[str, Any]:
    options = {**call["options"], "num_predict": tokens, "temperature": 0, "stop": []}
    return {**call, "prompt": prompt, "options": options, "raw": True, "think": False}
