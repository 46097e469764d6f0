"""A configuration's greedy answers to the user's requests."""

import json
from dataclasses import dataclass, field

from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.ollama.errors import BrokeOff
from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded
from tuner.workload.request import Request

_STRUCTURING = ("format", "response_format", "tools")


@dataclass(frozen=True)
class Answer:
    text: str = field(repr=False)
    thoughts: str = field(default="", repr=False)
    cut_at: int | None = None  # the limit in tokens, where that ended it


class Answers:
    """Greedy, so that a difference is the configuration's doing and not the dice's."""

    def __init__(self, server: Server, profile: WorkloadProfile, *, in_full: bool) -> None:
        """Unless `in_full`, plain text is taken only as far as it is timed."""
        self.server = server
        self._profile = profile
        self._in_full = in_full
        self._known: dict[str, list[Answer]] = {}

    def of(self, config: Config) -> list[Answer]:
        if key(config) not in self._known:
            # Afresh, as what is in the cache changes how sums are rounded.
            with self.server.load(config) as loaded:
                requests = enumerate(self.server.workload.requests)
                self._known[key(config)] = [self._ask(loaded, *each) for each in requests]
        return self._known[key(config)]

    def _ask(self, loaded: Loaded, place: int, request: Request) -> Answer:
        profile = self._profile
        tokens = profile.answer_length(place)
        if self._in_full or any(map(request.payload.get, _STRUCTURING)):
            tokens = max(4 * tokens, 256)
        room = (loaded.context or profile.context_floor) - profile.prompt_tokens[place] - 1
        tokens = min(tokens, max(room, 1))
        body = self.server.request(loaded, request, temperature=0, num_predict=tokens)
        seconds = 10 * profile.call_seconds * max(tokens / profile.answer_tokens, 1) + 60
        try:
            reply = self.server.client.generate(body, seconds)
        except BrokeOff as broken:
            return Answer("".join(broken.pieces))
        if vectors := reply.last.get("embeddings"):
            return Answer(json.dumps(vectors))
        is_cut = reply.timing.answer_tokens >= tokens
        return Answer("".join(reply.pieces), reply.thoughts, tokens if is_cut else None)
