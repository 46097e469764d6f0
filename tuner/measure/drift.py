"""How far a configuration's next-token probabilities are from a reference's.

Ollama gives log-probabilities for generated tokens only. So both are asked for one token after
the same text: the rendered prompt, plus ever more of the reference's greedy answer.
"""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from tuner.core.config import Config, key
from tuner.core.job import Job
from tuner.core.outcome import Drift, Status, TrialFailed
from tuner.measure.rig import Loaded, Rig

Distribution = dict[bytes, float]

MOST_POSITIONS = 256
FEWEST_POSITIONS = 32
MOST_PROMPTS = 4
_SMALLEST_REMAINDER = 1e-6  # below this, what the top 20 leave over is rounding error
# Penalties and stop strings would alter or hide the very token that is asked for.
_PLAIN = {"temperature": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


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
    references: Sequence[Distribution], candidates: Sequence[Distribution], available: int
) -> Drift:
    pairs = [(p, q) for p, q in zip(references, candidates, strict=False) if p]
    if len(pairs) < 2:
        raise TrialFailed(Status.UNGUARDED, "the server gave no log-probabilities")
    values = [divergence(p, q) for p, q in pairs]
    same = [bool(q) and max(p, key=p.__getitem__) == max(q, key=q.__getitem__) for p, q in pairs]
    return Drift(values, fmean(same), exhausted=len(candidates) >= available)


class DriftMeter:
    """Keeps the texts in memory only: they are the user's prompts and their answers."""

    def __init__(self, rig: Rig, reference: Config, job: Job) -> None:
        self.rig, self.reference, self.job = rig, reference, job
        # The reference may be far slower than the baseline, as when it spills to the CPU.
        self._seconds = max(300 * job.call_seconds, 600)
        self._texts: list[_Text] = []
        self._places: list[tuple[int, int]] = []
        self._expected: list[Distribution] = []
        self._seen: dict[str, list[Distribution]] = {}

    def prepare(self, positions: int) -> None:
        """Take the reference's side of the first positions."""
        if len(self._expected) >= min(positions, len(self._places) or positions):
            return
        with self.rig.running(self.reference, fresh=False) as loaded:
            if not self._texts:
                requests = sorted(self.rig.workload.requests, key=lambda r: -len(r.prompt))
                prompts = [request.prompt for request in requests[:MOST_PROMPTS]]
                length = MOST_POSITIONS // len(prompts)
                self._texts = [self._text(loaded, prompt, length) for prompt in prompts]
                self._places = _places(self._texts)
            self._expected += self._ask(loaded, len(self._expected), positions)

    def measure(self, config: Config, positions: int) -> Drift:
        self.prepare(positions)
        seen = self._seen.setdefault(key(config), [])
        if len(seen) < min(positions, len(self._places)):
            with self.rig.running(config, fresh=False) as loaded:
                seen += self._ask(loaded, len(seen), positions)
        return compare(self._expected, seen, len(self._places))

    def _text(self, loaded: Loaded, prompt: str, length: int) -> "_Text":
        client = self.rig.server.client
        body = self.rig.request(loaded, prompt, num_predict=1) | {"_debug_render_only": True}
        rendered = client.ask(body).get("_debug_info", {}).get("rendered_template")
        if not rendered:
            raise TrialFailed(Status.UNGUARDED, "the server doesn't show the rendered prompt")
        body = self._raw(loaded, rendered, num_predict=length) | {"stream": True}
        reply = client.generate(body, self._seconds)
        # Past the context's end a text would be cut, and differently for each configuration.
        room = self.job.context_floor - reply.timing.prompt_tokens - 2
        return _Text(rendered, [piece for piece in reply.pieces if piece][:room])

    def _raw(self, loaded: Loaded, text: str, **options: object) -> dict[str, object]:
        # The rendered text already says whether to think; `think` here would only split it off.
        return self.rig.request(loaded, text, **_PLAIN, **options) | {"raw": True, "think": False}

    def _ask(self, loaded: Loaded, start: int, stop: int) -> list[Distribution]:
        places, found = self._places[start:stop], {}
        for text, cut in sorted(places):  # rising, so that the prefix cache makes each one cheap
            body = self._raw(loaded, self._texts[text].whole[:cut], num_predict=1, stop=[])
            body |= {"logprobs": True, "top_logprobs": 20}
            first = (self.rig.server.client.ask(body, self._seconds).get("logprobs") or [{}])[0]
            shares: Distribution = {}
            for entry in first.get("top_logprobs", []):
                token = bytes(entry.get("bytes") or entry["token"].encode())
                shares[token] = shares.get(token, 0) + math.exp(entry["logprob"])
            found[text, cut] = shares
        return [found[place] for place in places]


class _Text:
    def __init__(self, prompt: str, answer: list[str]) -> None:
        self.whole = prompt + "".join(answer)
        self.cuts = [len(prompt) + len("".join(answer[:count])) for count in range(len(answer))]
        # A short answer gives too few positions, so the prompt's last words make up the number.
        words = [match.start() for match in re.finditer(r"(?<=\S)\s", prompt)]
        self.cuts += words[::-1][: max(FEWEST_POSITIONS - len(answer), 0)]


def _places(texts: list[_Text]) -> list[tuple[int, int]]:
    """Every text's first position, then every text's second, and so on."""
    ranked = [
        (rank, index, cut) for index, t in enumerate(texts) for rank, cut in enumerate(t.cuts)
    ]
    return [(index, cut) for _, index, cut in sorted(ranked)]
