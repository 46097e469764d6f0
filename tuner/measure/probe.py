"""One call on a running server, bounded in time, with the wait split into its parts."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from tuner.core.deadline import Deadline
from tuner.core.errors import TunerError
from tuner.core.outcome import Status, TrialFailed
from tuner.core.progress import Progress
from tuner.measure.pace import Pace, Streamed, feel_prompt, listen, nonce, pilot
from tuner.ollama.client import Client
from tuner.ollama.model import Model
from tuner.ollama.remote import entry_for
from tuner.workload.workload import BUNDLED_ANSWER_CAP, Workload

LONGEST_ANSWER = 4096
_POLL_SECONDS = 0.25


@dataclass
class Call:
    """Times are None where the call didn't get that far."""

    queue: float = 0.0
    load: float = 0.0
    prompt: float | None = None
    answer: float | None = None
    thinking: float = 0.0  # apart from the answer
    prompt_tokens: int = 0  # that were sent
    tokens_read: int = 0
    answer_tokens: int = 0  # thinking included
    thinking_tokens: int = 0
    estimated: set[str] = field(default_factory=set)  # the parts scaled up from a short stretch
    unfinished: str = ""  # the part that was still going on when the time was up
    failure: TrialFailed | None = None
    dropped: bool = False  # the model was gone a moment after it had answered
    before: list[dict[str, Any]] = field(default_factory=list)  # what was loaded
    during: list[dict[str, Any]] = field(default_factory=list)

    def count_saving(self, seconds: float) -> None:
        """Saving the last prompt's cache looks like a queue, but is part of reading the next."""
        if self.prompt is not None:
            saving = min(seconds, self.queue)
            self.queue, self.prompt = self.queue - saving, self.prompt + saving

    @property
    def work(self) -> float:
        return (self.prompt or 0) + (self.answer or 0) + self.thinking

    @property
    def total(self) -> float:
        return self.queue + self.load + self.work


class Probe:
    def __init__(
        self, client: Client, name: str, model: Model, workload: Workload, progress: Progress
    ) -> None:
        self._client, self._name, self._model = client, name, model
        self._workload, self._progress = workload, progress
        self._prompt = workload.longest.text
        self._body: dict[str, Any] = {"model": name, "options": workload.client_options}
        if workload.think is not None:
            self._body["think"] = workload.think
        self.call = Call(before=client.loaded())

    @property
    def listed(self) -> Mapping[str, Any]:
        """The model's entry in /api/ps, while it was loaded."""
        return entry_for(self._name, self.call.during)

    def load(self, budget: Deadline) -> bool:
        """Leaving in mid-load only ends the load."""
        self._progress.stage(f"Loading {self._model.label}")
        call, started = self.call, time.perf_counter()
        with self._failing(), self._polling() as sightings:
            try:
                self._client.ask(self._body, budget.left * 0.8)
            except TrialFailed as failure:
                if failure.status is not Status.TIMED_OUT:
                    raise
                call.unfinished = "load"
        waited = time.perf_counter() - started
        # A runner that must make room finishes its requests first, and that is no loading.
        before = _runners(call.before)
        held = [at for at, listed in sightings if _runners(listed) == before]
        evicted = any(before - _runners(listed) for _, listed in sightings)
        if before and held and (evicted or (call.unfinished and len(held) == len(sightings))):
            call.queue = min(max(held) - started, waited)
        call.load = waited - call.queue
        return not call.unfinished and not call.failure

    def generate(self, budget: Deadline) -> None:
        with self._failing(), self._polling(until_seen=True):
            self._generate(budget)

    def linger(self) -> None:
        """See whether the model stays. Unloading goes on after the answer."""
        time.sleep(2 * _POLL_SECONDS)
        if not self.call.failure and not self.call.unfinished:
            self.call.dropped = not self._client.loaded()

    def _generate(self, budget: Deadline) -> None:
        call, patience = self.call, budget.left / 2
        self._progress.stage("Feeling the server's pace")
        pace = pilot(self._client, self._body, patience)
        if pace is None:
            call.queue, call.unfinished = call.queue + patience, "queue"
            return
        waited, call.queue = call.queue, call.queue + pace.queue
        context = self._context()
        lead = "".join(layer.text() for layer in self._model.of_kind("system"))
        text, allowed = lead + self._prompt, budget.left / 3
        pace = feel_prompt(self._client, self._body, pace, text, context, allowed, budget)
        call.prompt_tokens = pace.tokens_in(text)
        call.tokens_read = min(call.prompt_tokens, context)
        reading = call.tokens_read * pace.prompt_token_seconds
        heard = Streamed()
        if reading <= min(allowed, budget.left / 2):
            self._progress.stage("Making your call")
            affordable = int(budget.left / 3 / max(pace.token_seconds, 1e-4))
            most = max(min(self._wanted() or LONGEST_ANSWER, affordable), 2)
            body = self._body | {"prompt": nonce() + self._prompt}
            body["options"] = self._body["options"] | {"num_predict": most}
            heard = listen(self._client, body, budget.left * 0.8)
        if heard.arrivals:
            call.queue = waited + max(pace.queue, heard.queue)
            self._note(heard)
        else:
            self._estimate(pace, reading)

    def _note(self, heard: Streamed) -> None:
        call, last = self.call, heard.last
        call.prompt = heard.seconds("prompt_eval") if last else heard.first_token
        call.answer_tokens, call.thinking_tokens = heard.tokens, heard.thinking_chunks
        call.thinking = max(heard.thinking_until - heard.first_token, 0)
        call.answer = heard.arrivals[-1] - heard.first_token - call.thinking
        if last:
            call.tokens_read = last.get("prompt_eval_count", 0)
            # The context that comes back holds the whole prompt, even one that was cut.
            call.prompt_tokens = max(len(last.get("context", [])) - heard.tokens, call.tokens_read)
        else:
            call.estimated.add("prompt")
        length = self._workload.answer_tokens
        if length and length != heard.tokens and heard.tokens > 1:
            call.answer += (length - heard.tokens) * heard.token_seconds
            call.answer_tokens = length
            call.estimated.add("answer")
        elif last.get("done_reason") != "stop" and heard.tokens != self._wanted():
            call.unfinished = "answer"

    def _estimate(self, pace: Pace, reading: float) -> None:
        call = self.call
        call.answer_tokens = self._wanted() or BUNDLED_ANSWER_CAP
        call.prompt, call.answer = reading, call.answer_tokens * pace.token_seconds
        call.estimated |= {"prompt", "answer"}

    def _wanted(self) -> int | None:
        workload = self._workload
        limit = (self._model.parameters | workload.client_options).get("num_predict", 0)
        caps = [limit] * (limit > 0) + [BUNDLED_ANSWER_CAP] * workload.bundled
        return workload.answer_tokens or min(caps, default=None)

    def _context(self) -> int:
        options = self._model.parameters | self._workload.client_options
        shown = self.listed.get("context_length")
        trained = self._model.header.number("context_length") or 2**20
        return int(shown or min(options.get("num_ctx") or trained, trained))

    @contextmanager
    def _failing(self) -> Iterator[None]:
        """A server that fails is there to be diagnosed too."""
        try:
            yield
        except TrialFailed as failure:
            self.call.failure = failure

    @contextmanager
    def _polling(
        self, *, until_seen: bool = False
    ) -> Iterator[list[tuple[float, list[dict[str, Any]]]]]:
        """What is loaded is asked all along, as a model may be gone once it has answered."""
        sightings, ended = [], threading.Event()

        def look() -> None:
            with suppress(TrialFailed, TunerError, RuntimeError):
                listed = self._client.loaded()
                sightings.append((time.perf_counter(), listed))
                if entry_for(self._name, listed):
                    self.call.during = listed

        def poll() -> None:
            while not ended.wait(_POLL_SECONDS) and not (until_seen and self.call.during):
                look()

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield sightings
        finally:
            ended.set()
        look()


def _runners(entries: list[dict[str, Any]]) -> set[tuple[object, ...]]:
    return {(entry["name"], entry.get("size"), entry.get("context_length")) for entry in entries}
