"""Finding out how slow someone's server is, with requests too small to hold it for long.

A batch of prompt runs to its end even if the client leaves, so no prompt is sent before
smaller ones have shown that it will be read in time.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tuner.core.deadline import Deadline
from tuner.ollama.client import Client
from tuner.workload.prefix import nonce

BYTES_PER_TOKEN = 3.0  # on the low side for prose, about right for code
PROBE_TOKENS = 4
SLOW_TOKEN_SECONDS = 1.0  # one such token tells enough
_TOKENS_TO_COUNT_BY = 64  # fewer say little about how a text splits


@dataclass(frozen=True)
class TokenRates:
    token_seconds: float
    prompt_token_seconds: float  # an upper bound, as longer prompts are read more efficiently
    queue: float
    bytes_per_token: float = BYTES_PER_TOKEN

    def tokens_in(self, text: str) -> int:
        return round(len(text.encode()) / self.bytes_per_token) + 1


def probe_decode(client: Client, call: Mapping[str, Any], seconds: float) -> TokenRates | None:
    """A few tokens from the loaded model. None if not even one comes."""
    reply = client.listen(_raw(call, "1, 2,", PROBE_TOKENS), seconds, SLOW_TOKEN_SECONDS)
    if reply is None:
        return None
    timing = reply.timing
    alone = timing.server_prompt_seconds or timing.first_token_seconds
    token = timing.seconds_per_token if timing.answer_tokens > 1 else alone
    return TokenRates(token, token, reply.queue_seconds)


def probe_prefill(
    client: Client,
    call: Mapping[str, Any],
    rates: TokenRates,
    text: str,
    max_tokens: int,
    allowed: float,
    budget: Deadline,
) -> TokenRates:
    """Send ever more of a text, until it is clear whether it can be read in `allowed` seconds."""
    sent = 1
    while (tokens := min(rates.tokens_in(text), max_tokens)) * rates.prompt_token_seconds > allowed:
        step = min(budget.left / 3, allowed)
        size = min(int(step / rates.prompt_token_seconds), tokens, 8 * max(sent, 4))
        if size < 2 * sent:
            break
        piece = text.encode()[: round(size * rates.bytes_per_token)].decode(errors="ignore")
        prompt = nonce() + piece
        reply = client.listen(_raw(call, prompt, 1), budget.left)
        if reply is None or not (read := reply.timing.prompt_tokens):
            break
        rates = replace(rates, prompt_token_seconds=reply.timing.server_prompt_seconds / read)
        if _TOKENS_TO_COUNT_BY <= read < max_tokens - 1:
            rates = replace(rates, bytes_per_token=len(prompt.encode()) / read)
        sent = size
    return rates


def _raw(call: Mapping[str, Any], prompt: str, tokens: int) -> dict[str, Any]:
    options = {**call["options"], "num_predict": tokens, "temperature": 0, "stop": []}
    return {**call, "prompt": prompt, "options": options, "raw": True, "think": False}
