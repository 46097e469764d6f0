"""Plays a workload so that it gets the cache hits that production would, and no others."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.core.outcome import Timing
from tuner.workload.prefix import nonce
from tuner.workload.request import START, Request
from tuner.workload.run import Run
from tuner.workload.workload import Workload


@dataclass(frozen=True)
class Step:
    """One request of a run, ready to be sent."""

    request: Request  # with its nonce
    place: int  # in the workload's `requests`
    cacheable_tokens: int  # the most of its prompt that may come from the cache


class Player:
    """Once it is warm, several threads may play at once."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._warm_tokens = 0

    def warm_up(self, send: Callable[[Request], Timing]) -> Timing:
        """After this the cache holds what all runs begin with, as it does in production."""
        timing = send(self.short_request())
        self._warm_tokens = timing.prompt_tokens
        return timing

    def play(self, run: Run, send: Callable[[Step], Timing]) -> list[Timing]:
        """A run has one nonce, so its requests can reuse each other's work and no one else's."""
        mark = nonce()
        cacheable = self._warm_tokens
        timings = []
        for request in run.requests:
            marked = request.marked(self._workload.shared_until, mark)
            timing = send(Step(marked, self._workload.place(request), cacheable))
            timings.append(timing)
            cacheable = max(cacheable, timing.prompt_tokens + timing.answer_tokens)
        return timings

    def short_request(self) -> Request:
        """What all runs begin with, and next to nothing else."""
        workload = self._workload
        return workload.longest.opener(workload.shared_until, nonce() + "Hello")


def uncached(request: Request) -> Request:
    """For a server that isn't warmed up first, where what the cache holds is unknown."""
    return request.marked(START, nonce())
