"""Greedy answers to the user's requests, so that a difference is never the dice's doing."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tuner.core.outcome import Timing
from tuner.core.profile import WorkloadProfile
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.measure.calibration import own_answer_limit
from tuner.ollama.errors import BrokeOff, PromptTooLong, UnreadableAnswer
from tuner.quality.at_once import at_once
from tuner.quality.json_text import opens_json
from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded
from tuner.workload.request import Request

LEAST_WHOLE_TOKENS, ROOM_FOR_MORE = 256, 4  # An answer may be this many times as long as usual.
LABEL_TOKENS = 32


@dataclass(frozen=True)
class Answer:
    text: str = field(repr=False)
    thoughts: str = field(default="", repr=False)
    cut_at: int | None = None  # This is the tuner's limit in tokens, where that ended it.
    calls: list[dict[str, Any]] = field(default_factory=list, repr=False)
    failed: bool = False  # The application would have got an error.


def ask(
    server: Server, loaded: Loaded, request: Request, tokens: int, seconds: float
) -> tuple[Answer, Timing]:
    own = own_answer_limit(server, request)
    is_own = 0 < own <= tokens
    body = server.request(loaded, request, temperature=0, num_predict=own if is_own else tokens)
    started = time.perf_counter()
    try:
        reply = server.client.generate(body, seconds)
    except (BrokeOff, UnreadableAnswer, PromptTooLong) as failure:
        pieces = failure.pieces if isinstance(failure, BrokeOff) else []
        waited = time.perf_counter() - started
        return Answer("".join(pieces), failed=True), Timing(waited, waited, 0, len(pieces))
    if vectors := reply.last.get("embeddings"):
        return Answer(json.dumps(vectors)), reply.timing
    cut_at = tokens if reply.timing.answer_tokens >= tokens and not is_own else None
    return Answer("".join(reply.pieces), reply.thoughts, cut_at, reply.calls), reply.timing


class Answers:
    """Those of each configuration to the workload's `judged` requests."""

    def __init__(
        self,
        server: Server,
        profile_for: Callable[[Config], WorkloadProfile],
        progress: Progress,
        *,
        in_full: bool,
    ) -> None:
        """Unless `in_full`, plain text is taken only as far as it is timed."""
        self.server, self.requests = server, server.workload.judged
        self.seconds = 0.0  # They have taken this long so far.
        self._profile_for, self._progress, self._profile = profile_for, progress, profile_for({})
        self._in_full = in_full or bool(self._profile.thinking_tokens)
        self._known: dict[tuple[str, bool], list[Answer]] = {}

    def of(
        self, config: Config, enough: Callable[[list[Answer]], bool], *, again: bool = False
    ) -> list[Answer]:
        """The first few, or all. Those that are asked for `again` are a second set."""
        answers = self._known.get((key(config), again), [])
        if len(answers) == len(self.requests) or (answers and enough(answers)):
            return answers
        answers, started = [], time.monotonic()
        # Each set begins on a fresh load, as what is in the cache changes how sums are rounded.
        with self.server.load(config) as loaded:
            count, clients = len(self.requests), self._profile_for(config).clients
            # A running server may load the model again after an error, which only one client can.
            clients = 1 if self.server.traits.is_shared else clients
            for start in range(0, count, clients):
                self._progress.stage("Asking for the answers", start, count)
                places = range(start, min(start + clients, count))
                answers += at_once(self.server.client, partial(self._ask, loaded), places)
                if enough(answers):
                    break
        self.seconds += time.monotonic() - started
        self._known[key(config), again] = answers
        return answers

    def _ask(self, loaded: Loaded, place: int) -> Answer:
        profile, request = self._profile, self.requests[place]
        is_timed = place < len(profile.prompt_tokens)
        prompt = profile.prompt_tokens[place] if is_timed else max(profile.prompt_tokens)
        usual = max(profile.answer_lengths, default=profile.answer_tokens)
        usual = profile.answer_length(place) if is_timed else usual
        room = (loaded.context or profile.context_floor) - (0 if profile.outgrows else prompt)

        def up_to(tokens: int) -> Answer:
            seconds = 10 * profile.call_seconds * max(tokens / profile.answer_tokens, 1) + 60
            seconds *= self._profile_for(loaded.config).clients
            return ask(self.server, loaded, request, min(tokens, max(room - 1, 1)), seconds)[0]

        if not (self._in_full or request.asks_for_structure):
            start = up_to(max(usual, LABEL_TOKENS))
            if not (start.cut_at and opens_json(start.text)):
                return start
        return up_to(max(ROOM_FOR_MORE * usual, LEAST_WHOLE_TOKENS))
