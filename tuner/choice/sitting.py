"""One model's answers to the requests, each timed as the application would wait for it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tuner.core.errors import BadInput
from tuner.core.outcome import Status, Timing, TrialFailed
from tuner.core.profile import NONCE_TOKENS
from tuner.core.values import Config
from tuner.hardware.gpu import Gpu
from tuner.measure.calibration import FIRST_CALL_SECONDS, count_tokens, with_context
from tuner.measure.interference import Interference
from tuner.quality.answers import Answer, ask
from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded
from tuner.workload.excerpts import run_of
from tuner.workload.known_answers import sampled
from tuner.workload.player import Player, Step
from tuner.workload.request import Request
from tuner.workload.run import Entry, Run, weights_of
from tuner.workload.thinking import Level, at_level
from tuner.workload.workload import Workload

# Given a request's place, it has the most tokens of the answer, and the seconds to wait for it.
Limits = Callable[[int], tuple[int, float]]


@dataclass(frozen=True)
class Heard:
    entry: Entry
    answer: Answer
    timing: Timing
    interference: float


def run_to_judge(workload: Workload) -> Run:
    """A conversation keeps its order. Other requests are shuffled, so that a few stand for all."""
    chosen = sampled(workload.given)
    if workload.conversations:
        places = {id(request): place for place, request in enumerate(workload.given)}
        return run_of(workload.conversations, [places[id(request)] for request in chosen])
    weights = weights_of(workload.given)
    return Run(tuple(Entry(request, weights[request.sha256]) for request in chosen))


class Sitting:
    """It is a `Sender`."""

    def __init__(
        self,
        server: Server,
        think: Level | None,
        run: Run,
        gpus: Sequence[Gpu],
        interference: Interference,
    ) -> None:
        self._server, self._think, self._run = server, think, run
        self._gpus, self._interference = gpus, interference
        self._player = Player(server.workload)
        self._config: Config | None = None
        self._limits = 1, 0.0
        self._heard: Heard | None = None
        self.loses_answer = False

    @property
    def has_raised_context(self) -> bool:
        return self._config != self._server.own_config(["num_ctx"])

    @contextmanager
    def loaded(self, answer_room: int) -> Iterator[Loaded]:
        """Its context is raised where it would cut a request and an answer of that length."""
        server, own = self._server, self._server.own_config(["num_ctx"])
        with server.load(self._config or own) as loaded:
            self._config = self._config or self._holding_all(own, loaded, answer_room)
        with server.load(self._config, fresh=False) as self._loaded:
            in_full = self._loaded.capabilities.uses_checkpoints or self._loaded.capabilities.gpu
            self._player.warm_up(self.prime, in_full=in_full)
            yield self._loaded

    def answers(self, places: Iterable[int], limits: Limits) -> Iterator[Heard]:
        """The places count the run's timed requests, and must rise."""
        entries, last = self._run.entries, -1
        numbers = [number for number, entry in enumerate(entries) if entry.weight]
        for place in places:
            number, start = numbers[place], numbers[place - 1] + 1 if place else 0
            if self._server.workload.conversations and start - 1 > last:
                start -= 1  # In production the request before it has filled the cache.
            before = (replace(entry, weight=0) for entry in entries[start:number])
            self._limits, last = limits(place), number
            # No request comes twice on a load, so none needs a nonce that could alter its answer.
            self._player.play(Run((*before, entries[number])), self, verbatim=True)
            assert self._heard
            yield self._heard

    def time(self, step: Step) -> Timing:
        server, request = self._server, at_level(step.request, self._think)
        with server.monitor(self._gpus) as monitor:
            answer, timing = ask(server, self._loaded, request, *self._limits)
        if monitor.slept:
            raise TrialFailed(Status.INTERRUPTED, "the machine slept")
        self._interference.note(monitor)
        disturbed = self._interference.of(monitor, self._loaded)
        self._heard = Heard(step.entry, answer, timing, disturbed)
        self.loses_answer = bool(answer.thoughts)
        return timing

    def prime(self, request: Request) -> Timing:
        request = at_level(request, self._think)
        return ask(self._server, self._loaded, request, 1, FIRST_CALL_SECONDS)[1]

    def _holding_all(self, own: Config, loaded: Loaded, answer_room: int) -> Config:
        server = self._server
        longest = max(self._run.requests, key=lambda each: each.size + each.template_tokens)
        room, context = answer_room + NONCE_TOKENS, loaded.context
        # No token is shorter than a byte, so most requests need no count.
        if not context or longest.size + longest.template_tokens + room <= context:
            return own
        if (needed := count_tokens(server, own, longest) + room) <= context:
            return own
        trained = server.variants.model.header.number("context_length") or needed
        try:
            return with_context(server, own, needed, trained)
        except BadInput:
            why = f"its context holds {max(context, trained * (needed > trained))} tokens"
            raise TrialFailed(Status.TRUNCATED, f"{why}, and a request needs {needed}") from None
