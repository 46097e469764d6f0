"""A workload's unit: requests that are sent in order, each after the answer to the last."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.workload.request import Request


@dataclass(frozen=True)
class Entry:
    request: Request
    weight: float = 1.0  # 1 on average over a run; 0 for one that only fills the cache
    # The rest is for conversations.
    number: int = 0  # in the recording, from 1
    turn: int = 0  # in its conversation, from 1; 0 for a side call
    answered: Request | None = None  # leaves the recorded answer in the cache


@dataclass(frozen=True)
class Run:
    entries: tuple[Entry, ...]
    weight: float = 1.0  # how often it is played, relative to the others

    @property
    def timed(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.weight]

    @property
    def requests(self) -> list[Request]:
        """Those that are timed."""
        return [entry.request for entry in self.timed]

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for runs that time the same."""
        return tuple(request.sha256 for request in self.requests)

    @property
    def size(self) -> int:
        """That of its longest request, which the context must hold."""
        return max(request.size for request in self.requests)


def runs_of(given: Sequence[Request]) -> list[Run]:
    """Each request is a run of one. Equal ones are one run, and their weights add up."""
    distinct = {request.sha256: request for request in given}
    return [Run((Entry(distinct[name]),), weight) for name, weight in weights_of(given).items()]


def weights_of(given: Sequence[Request]) -> dict[str, float]:
    """How often each request is sent, by its hash."""
    weights = defaultdict[str, float](float)
    for request in given:
        weights[request.sha256] += request.weight
    return weights
