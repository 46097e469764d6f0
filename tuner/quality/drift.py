"""How far a configuration's next-token probabilities are from a reference's.

Ollama gives log-probabilities for generated tokens only. So both are asked for one token after
the same text: the rendered prompt, plus ever more of the reference's greedy answer.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from tuner.core.outcome import Drift, Status, TrialFailed
from tuner.core.profile import NONCE_TOKENS, WorkloadProfile
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.ollama.errors import BrokeOff
from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded
from tuner.workload.messages import IMAGE
from tuner.workload.request import Request

Distribution = dict[bytes, float]

MAX_POSITIONS = 256
MAX_PROMPTS = 4
_SMALLEST_REMAINDER = 1e-6  # below this, what the top 20 leave over is rounding error
# Penalties and stop strings would alter or hide the very token that is asked for.
_PLAIN: dict[str, object] = {
    "temperature": 0,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def divergence(reference: Distribution, candidate: Distribution) -> float:
    """KL divergence, with the tokens that aren't in both lists pooled into one."""
    if not candidate:
        # Ollama shows nothing when the answer ends. Some other token then came first, so the
        # reference's favourite had one half at most.
        token, share = max(reference.items(), key=lambda item: item[1])
        return divergence(reference, {token: 0.5}) if share > 0.5 else 0.0
    pairs = [(reference[token], candidate[token]) for token in reference.keys() & candidate.keys()]
    p_rest, q_rest = (1 - sum(pair[side] for pair in pairs) for side in (0, 1))
    pairs.append((max(p_rest, _SMALLEST_REMAINDER), max(q_rest, _SMALLEST_REMAINDER)))
    return max(sum(p * math.log(p / q) for p, q in pairs if p > 0 and q > 0), 0.0)


def compare(
    references: Sequence[Distribution], candidates: Sequence[Distribution], exhausted: bool
) -> Drift:
    pairs = [(p, q) for p, q in zip(references, candidates, strict=False) if p]
    if len(pairs) < 2:
        raise TrialFailed(Status.UNGUARDED, "the server gave no log-probabilities")
    same = [bool(q) and max(p, key=p.__getitem__) == max(q, key=q.__getitem__) for p, q in pairs]
    return Drift([round(divergence(p, q), 6) for p, q in pairs], fmean(same), exhausted)


@dataclass
class _Text:
    whole: str
    ended: bool = False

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
        self._texts: list[_Text] = []
        self._places: list[tuple[int, int]] = []
        self._expected: list[Distribution] = []
        self._seen: dict[str, list[Distribution]] = {}

    def prepare(self, positions: int) -> None:
        """Take the reference's side of the first positions."""
        if len(self._places) >= positions or self._ended:
            return
        with self._running(self.reference) as loaded:
            if not self._texts:
                requests = sorted(self.server.workload.requests, key=lambda r: -r.size)
                self._texts = [self._render(loaded, r) for r in requests[:MAX_PROMPTS]]
            # On copies, so that an attempt that fails leaves nothing half done.
            texts = [replace(text) for text in self._texts]
            wanted = math.ceil(positions / len(texts))
            added = []
            for index, text in enumerate(texts):
                have = sum(owner == index for owner, _ in self._places)
                added += [(index, cut) for cut in self._extend(loaded, text, have, wanted)]
            self._expected += self._ask(loaded, texts, added)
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

    def _render(self, loaded: Loaded, request: Request) -> _Text:
        if not request.route.is_native or IMAGE in request.text:
            request = request.as_plain_chat()
        body = self.server.request(loaded, request, num_predict=1) | {"_debug_render_only": True}
        rendered = self.server.client.ask(body).get("_debug_info", {}).get("rendered_template")
        if not rendered:
            raise TrialFailed(Status.UNGUARDED, "the server doesn't show the rendered prompt")
        return _Text(rendered)

    def _extend(self, loaded: Loaded, text: _Text, have: int, wanted: int) -> list[int]:
        more = min(wanted, self._room) - have
        if text.ended or wanted <= have:
            return []
        words = [match.start() for match in re.finditer(r"(?<=\S)\s", text.whole)]
        # A greedy answer can fall into a loop, which any model predicts and so shows no drift.
        body = self._raw(loaded, text.whole, num_predict=max(more, 1), repeat_penalty=1.1)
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

    def _raw(self, loaded: Loaded, text: str, **options: object) -> dict[str, object]:
        # The rendered text already says whether to think; `think` here would only split it off.
        return self.server.request(loaded, text, **_PLAIN | options) | {"raw": True, "think": False}

    def _ask(
        self, loaded: Loaded, texts: list[_Text], places: list[tuple[int, int]]
    ) -> list[Distribution]:
        found = {}
        for text, cut in sorted(places):  # rising, so that the prefix cache makes each one cheap
            body = self._raw(loaded, texts[text].whole[:cut], num_predict=1, stop=[])
            body |= {"logprobs": True, "top_logprobs": 20}
            first = (self.server.client.ask(body, self._seconds).get("logprobs") or [{}])[0]
            shares: Distribution = {}
            for entry in first.get("top_logprobs", []):
                token = bytes(entry.get("bytes") or entry["token"].encode())
                shares[token] = shares.get(token, 0) + math.exp(entry["logprob"])
            found[text, cut] = shares
        return [found[place] for place in places]
