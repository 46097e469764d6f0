"""A workload: the requests to tune for, and what the user's client sends with each."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tuner.workload.request import Request, Spot, end_of_shared_prefix
from tuner.workload.selection import select

BUNDLED = "(bundled)"
ANSWER_CAP = 512
BUNDLED_ANSWER_CAP = 64  # a made-up prompt doesn't earn a long wait


@dataclass(frozen=True)
class Source:
    """All the requests of one file, folder or argument."""

    source: str
    sha256: str
    characters: int
    requests: int = 1


@dataclass(frozen=True)
class Workload:
    given: list[Request]
    client_options: dict[str, Any] = field(default_factory=dict)
    think: bool | None = None
    answer_tokens: int | None = None
    clients: int = 1
    skipped: list[str] = field(default_factory=list)  # a folder's files that hold no text

    @cached_property
    def requests(self) -> list[Request]:
        """Those that are timed."""
        searched, confirmed = self._selected
        return list({request.sha256: request for request in (*searched, *confirmed)}.values())

    def mix(self, *, confirming: bool) -> dict[int, float]:
        """What one sample times: places in `requests`, and the share that each stands for."""
        places = {request.sha256: place for place, request in enumerate(self.requests)}
        chosen = self._selected[confirming]
        total = sum(request.weight for request in chosen)
        return {places[request.sha256]: request.weight / total for request in chosen}

    @cached_property
    def shared_until(self) -> Spot:
        """The end of what all requests begin with, which a cache serves in production too."""
        return end_of_shared_prefix(self.given)

    @property
    def longest(self) -> Request:
        return max(self.requests, key=lambda request: request.size)

    @property
    def bundled(self) -> bool:
        return self.given[0].source == BUNDLED

    @property
    def answer_cap(self) -> int:
        return BUNDLED_ANSWER_CAP if self.bundled else ANSWER_CAP

    def sources(self) -> list[Source]:
        grouped: dict[str, list[Request]] = {}
        for request in self.given:
            grouped.setdefault(request.source, []).append(request)
        return [
            Source(name, _digest(group), sum(len(request.text) for request in group), len(group))
            for name, group in grouped.items()
        ]

    @cached_property
    def _selected(self) -> tuple[list[Request], list[Request]]:
        return select(self.given)


def _digest(requests: list[Request]) -> str:
    if len(requests) == 1 and requests[0].weight == 1:
        return requests[0].sha256
    listed = sorted(f"{request.sha256} {request.weight}" for request in requests)
    return hashlib.sha256("\n".join(listed).encode()).hexdigest()
