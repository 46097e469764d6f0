"""Plays a workload so that it gets the cache hits that production would, and no others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tuner.core.outcome import Timing
from tuner.core.profile import PROBED_SHARE
from tuner.workload.prefix import nonce
from tuner.workload.request import START, Request
from tuner.workload.run import Entry, Run
from tuner.workload.workload import Workload


@dataclass(frozen=True)
class Step:
    """One timed request of a run, ready to be sent."""

    request: Request  # with its nonce
    entry: Entry
    cacheable_tokens: int  # the most of its prompt that may come from the cache


class Sender(Protocol):
    def time(self, step: Step) -> Timing: ...

    def prime(self, request: Request) -> Timing:
        """Only for what it leaves in the cache."""

    @property
    def loses_answer(self) -> bool:
        """Whether the recorded answer can't be put where production has it in the cache."""


class Player:
    """Once it is warm, several threads may play at once."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._warm_tokens = 0

    def warm_up(self, send: Callable[[Request], Timing], *, in_full: bool = False) -> Timing:
        """After this the cache holds what all runs begin with, as it does in production.

        A model that can go back only to a checkpoint is warmed up `in_full`. A short request would
        leave one just at the end of the shared start, where real traffic has none.
        """
        workload = self._workload
        request = self.short_request()
        if in_full and workload.shared_until != START:
            request = workload.longest.marked(workload.shared_until, nonce())
        timing = send(request)
        self._warm_tokens = timing.prompt_tokens
        return timing

    def play(self, run: Run, sender: Sender, *, verbatim: bool = False) -> list[Timing]:
        """A run has one nonce, so its requests can reuse each other's work and no one else's.

        Only a run that meets an empty cache may go `verbatim`.
        """
        mark = "" if verbatim else nonce()
        spot = self._workload.shared_until
        cacheable = self._warm_tokens
        timings = []
        for entry in run.entries:
            request = entry.request.marked(spot, mark)
            if entry.weight:
                timings.append(timing := sender.time(Step(request, entry, cacheable)))
                cacheable = max(cacheable, timing.prompt_tokens + timing.answer_tokens)
            # Our answer differs from the recorded one, which takes its place in the cache.
            if entry.answered and not sender.loses_answer:
                primer = entry.answered.marked(spot, mark)
            elif entry.weight:
                continue
            else:
                primer = request
            cacheable = max(cacheable, sender.prime(primer).prompt_tokens + 1)
        return timings

    def nonce_seconds(self, timing: Timing) -> float:
        """The most that a nonce would have added to a request that went without."""
        tokens = len(nonce())
        read = max(timing.prompt_tokens - self._warm_tokens, 0) + tokens  # the warm-up had one
        return timing.first_token_seconds * tokens / read

    def probe(self) -> Request | None:
        """The longest request, with only the start of the text that is its own."""
        workload = self._workload
        request, spot = workload.longest, workload.shared_until
        if workload.conversations or workload.embeds or not workload.is_native:
            return None
        *before, last = request.turns
        start = spot.offset if spot.turn == len(before) else 0
        own = len(last.text) - start
        if own < sum(len(turn.text) for turn in before[spot.turn :]):
            return None  # most of it is in earlier messages
        short = request.with_last_text(last.text[: start + round(own * PROBED_SHARE)])
        return short and short.marked(spot, nonce())

    def short_request(self) -> Request:
        """What all runs begin with, and next to nothing else."""
        workload = self._workload
        if workload.conversations:
            return Request({"prompt": nonce() + "Hello"}, "")
        return workload.longest.opener(workload.shared_until, nonce() + "Hello")
