"""A few requests that stand for many."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from tuner.workload.request import Request

FEW = 3
# Requests are sorted by length and cut into bands, which end at these shares of their weight.
SEARCH_BANDS = (0.5, 1.0)
CONFIRMATION_BANDS = (0.3, 0.6, 0.9, 0.98, 1.0)  # narrow at the top, for the percentiles
DOMINANT = 0.25  # a workload can't be confirmed without a request that has more of its weight


def select(given: Sequence[Request]) -> tuple[list[Request], list[Request]]:
    """Those for the search and those for confirmation, weighted for all that they stand for."""
    weights, requests = defaultdict[str, float](float), {r.sha256: r for r in given}
    for request in given:
        weights[request.sha256] += request.weight
    distinct = [replace(requests[name], weight=weight) for name, weight in weights.items()]
    distinct.sort(key=lambda request: (request.size, request.sha256))
    searched = [*_representatives(distinct[:-1], SEARCH_BANDS), distinct[-1]]
    seen, total = {request.sha256 for request in searched}, sum(weights.values())
    others = [request for request in distinct if request.sha256 not in seen]
    if len(others) < FEW:
        return searched, distinct
    dominant = [r for r in distinct if r.sha256 in seen and r.weight > DOMINANT * total]
    return searched, [*_representatives(others, CONFIRMATION_BANDS), *dominant]


def _representatives(requests: list[Request], bands: Sequence[float]) -> list[Request]:
    """The one in the middle of each band, with the band's weight."""
    if len(requests) <= len(bands):
        return requests
    reached = list(accumulate(request.weight for request in requests))
    chosen = defaultdict[int, float](float)
    for low, high in zip((0, *bands), bands, strict=False):
        middle = (low + high) / 2 * reached[-1]
        place = next(place for place, weight in enumerate(reached) if weight >= middle)
        chosen[place] += (high - low) * reached[-1]
    return [replace(requests[place], weight=weight) for place, weight in chosen.items()]
