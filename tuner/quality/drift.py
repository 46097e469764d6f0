"""How far a configuration's next-token probabilities are from a reference's.

Ollama gives log-probabilities for generated tokens only. So both are asked for one token after
the same text: the rendered prompt, plus ever more of the reference's greedy answer.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tuner.core.outcome import Drift, Status, TrialFailed
from tuner.core.profile import NONCE_TOKENS, WorkloadProfile
from tuner.core.route import Route
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.knobs.prompt_cache import CACHE_REUSE
from tuner.ollama.errors import BrokeOff
from tuner.quality.divergence import Distribution, compare
from tuner.servers.protocol import Server
from tuner.servers.raw import GREEDY, raw_request
from tuner.servers.read_back import Loaded
from tuner.workload.messages import IMAGE
from tuner.workload.request import Request, texts_of

MAX_POSITIONS = 256
MAX_PROMPTS = 4
LEAD_UP_TURNS = 4
# A text may be cut before a space, or between two characters of a script that has no spaces.
_BETWEEN_WORDS = re.compile(r"(?<=\S)(?=\s)|(?<=[\u2e80-\ud7af])(?=[\u2e80-\ud7af])")
# A greedy answer can fall into a loop, which any model predicts and which so shows no drift.
_NO_LOOPS: dict[str, object] = {"repeat_penalty": 1.1}


@dataclass
class _Text:
    whole: str
    ended: bool = False
    cuts: tuple[int, ...] = ()  # These are known beforehand where `whole` holds all of the answer.
    lead_up: tuple[str, ...] = ()  # These are the prompts of the turns before it.

    def grow(self, pieces: list[str]) -> list[int]:
        """Append pieces of the answer, and give the place before each."""
        cuts = []
        for piece in pieces:
            cuts.append(len(self.whole))
            self.whole += piece
        return cuts


class DriftMeter:
    """Keeps the texts in memory only: they are the user's prompts and their answers."""

    def __init__(self, server: Server, reference: Config, profile: WorkloadProfile) -> None:
        self.server, self.reference = server, reference
        # The reference may be far slower than the baseline, as when it spills to the CPU.
        self._seconds = max(300 * profile.call_seconds, 600)
        trained = server.variants.model.header.number("context_length") or 2**20
        self._context = min(max(profile.prompt_tokens) + MAX_POSITIONS + NONCE_TOKENS, trained)
        self._room = self._context - max(profile.prompt_tokens) - NONCE_TOKENS // 2
        self._outgrows = profile.outgrows
        self._thinks = profile.thinking_tokens > 0
        self._texts: list[_Text] = []
        self._places: list[tuple[int, int]] = []
        self._expected: list[Distribution] = []
        self._seen: dict[str, list[Distribution]] = {}

    def prepare(self, positions: int) -> None:
        """Take the reference's side of the first positions."""
        if len(self._places) >= positions or self._ended:
            return
        if not self._texts:
            # Which of a chat's messages are dropped depends on the user's own context.
            own = self.server.load(self.reference, fresh=False)
            with own if self._outgrows else self._running(self.reference) as loaded:
                self._texts = [self._led_up_to(loaded, request) for request in self._requests()]
        with self._running(self.reference) as loaded:
            # On copies, so that an attempt that fails leaves nothing half done.
            texts = [replace(text) for text in self._texts]
            wanted = math.ceil(positions / len(texts))
            added = []
            for index, text in enumerate(texts):
                have = sum(owner == index for owner, _ in self._places)
                added += [(index, cut) for cut in self._extend(loaded, text, have, wanted)]
            expected = self._expected + self._ask(loaded, texts, added)
            if sum(map(bool, expected[:positions])) < 2:
                raise TrialFailed(Status.UNGUARDED, "the server gave no log-probabilities")
            self._expected = expected
            self._places += added
            self._texts = texts

    def measure(self, config: Config, positions: int) -> Drift:
        self.prepare(positions)
        seen = self._seen.setdefault(key(config), [])
        if len(seen) < min(positions, len(self._places)):
            with self._running(config) as loaded:
                seen += self._ask(loaded, self._texts, self._places[len(seen) : positions])
        exhausted = len(seen) >= MAX_POSITIONS or (self._ended and len(seen) == len(self._places))
        return compare(self._expected, seen, exhausted)

    @property
    def _ended(self) -> bool:
        return bool(self._places) and all(text.ended for text in self._texts)

    @contextmanager
    def _running(self, config: Config) -> Iterator[Loaded]:
        """The texts may be longer than the job's answer, and must never be cut."""
        with self.server.load(config, fresh=False) as loaded:
            if (loaded.context or self._context) >= self._context:
                yield loaded
                return
        with self.server.load(config | {"num_ctx": self._context}) as loaded:
            yield loaded

    def _requests(self) -> list[Request]:
        """The longest, and first those whose cache could be shifted."""
        workload = self.server.workload
        shifted = {each.sha256 for each in workload.conversations.after_drops()}
        ordered = sorted(workload.requests, key=lambda r: (r.sha256 not in shifted, -r.size))
        return ordered[:MAX_PROMPTS]

    def _led_up_to(self, loaded: Loaded, request: Request) -> _Text:
        earlier = self.server.workload.conversations.before(request)[-LEAD_UP_TURNS:]
        lead_up = tuple(self._render(loaded, _renderable(each)) for each in earlier)
        return replace(self._text_of(loaded, _renderable(request)), lead_up=lead_up)

    def _text_of(self, loaded: Loaded, request: Request) -> _Text:
        thought = self._with_thoughts(loaded, request) if self._thinks else None
        return thought or _Text(self._render(loaded, request))

    def _with_thoughts(self, loaded: Loaded, request: Request) -> _Text | None:
        """A raw answer loses the control tokens around thoughts, and the template puts them in."""
        if not request.is_chat:
            request = Request(texts_of(Route.CHAT, request.turns), request.source, Route.CHAT)
        tokens = max(self._room - NONCE_TOKENS, 1)  # The control tokens need room too.
        body = self.server.request(loaded, request, **GREEDY | _NO_LOOPS, num_predict=tokens)
        try:
            reply = self.server.client.generate(body, self._seconds)
        except BrokeOff:
            return None
        parts = {"thinking": reply.thoughts.strip(), "content": "".join(reply.pieces).strip()}
        messages = [*request.payload["messages"], {"role": "assistant", **parts}]
        answered = Request(request.payload | {"messages": messages}, request.source, Route.CHAT)
        whole, cuts = self._render(loaded, answered), list[int]()
        for part in parts.values():
            if part and (start := whole.rfind(part)) >= 0:
                cuts += [start + gap.start() for gap in _BETWEEN_WORDS.finditer(part)]
        # Some templates leave thoughts out, and then a raw answer is the better text.
        is_shown = parts["thinking"] and parts["thinking"] in whole
        return _Text(whole, cuts=tuple(cuts)) if is_shown and len(cuts) > 1 else None

    def _render(self, loaded: Loaded, request: Request) -> str:
        body = self.server.request(loaded, request, num_predict=1) | {"_debug_render_only": True}
        rendered = self.server.client.ask(body).get("_debug_info", {}).get("rendered_template")
        if not rendered:
            raise TrialFailed(Status.UNGUARDED, "the server doesn't show the rendered prompt")
        return str(rendered)

    def _extend(self, loaded: Loaded, text: _Text, have: int, wanted: int) -> list[int]:
        more = min(wanted, self._room) - have
        if text.ended or wanted <= have:
            return []
        if text.cuts:
            text.ended = wanted >= len(text.cuts)
            return list(text.cuts[have:wanted])
        words = [gap.start() for gap in _BETWEEN_WORDS.finditer(text.whole)]
        body = raw_request(self.server, loaded, text.whole, num_predict=max(more, 1), **_NO_LOOPS)
        try:
            reply = self.server.client.generate(body, self._seconds)
            pieces = reply.pieces
            text.ended = reply.last.get("done_reason") != "length" or wanted >= self._room
        except BrokeOff as broken:
            pieces, text.ended = broken.pieces, True
        cuts = text.grow([piece for piece in pieces if piece])
        if text.ended and not have:
            # A short answer gives too few positions, so the prompt's last words make them up.
            cuts += words[::-1][: wanted - len(cuts)]
        return cuts

    def _ask(
        self, loaded: Loaded, texts: list[_Text], places: list[tuple[int, int]]
    ) -> list[Distribution]:
        found, last = {}, None
        for text, cut in sorted(places):  # rising, so that the prefix cache makes each one cheap
            # A cache that is shifted from turn to turn still shows what was dropped on the way.
            if text != last and loaded.config.get(CACHE_REUSE.name):
                for prompt in texts[text].lead_up:
                    body = raw_request(self.server, loaded, prompt, num_predict=1)
                    self.server.client.ask(body, self._seconds)
            last = text
            body = raw_request(self.server, loaded, texts[text].whole[:cut], num_predict=1, stop=[])
            body |= {"logprobs": True, "top_logprobs": 20}
            first = (self.server.client.ask(body, self._seconds).get("logprobs") or [{}])[0]
            shares: Distribution = {}
            for entry in first.get("top_logprobs", []):
                token = bytes(entry.get("bytes") or entry["token"].encode())
                shares[token] = shares.get(token, 0) + math.exp(entry.get("logprob", 0))
            found[text, cut] = shares
        return [found[place] for place in places]


def _renderable(request: Request) -> Request:
    is_plain = request.route.is_native and IMAGE not in request.text
    return request if is_plain else request.as_plain_chat()
