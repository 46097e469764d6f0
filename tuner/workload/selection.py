"""A few runs that stand for many."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from tuner.workload.run import Run

FEW = 3
# Runs are sorted by length and cut into bands, which end at these shares of their weight.
SEARCH_BANDS = (0.5, 1.0)
CONFIRMATION_BANDS = (0.3, 0.6, 0.9, 0.98, 1.0)  # narrow at the top, for the percentiles
DOMINANT = 0.25  # a workload can't be confirmed without a run that has more of its weight


def select(given: Sequence[Run]) -> tuple[list[Run], list[Run]]:
    """Those for the search and those for confirmation, weighted for all that they stand for."""
    runs = sorted(given, key=lambda run: (run.size, run.key))
    searched = [*_representatives(runs[:-1], SEARCH_BANDS), runs[-1]]
    seen = {run.key for run in searched}
    others = [run for run in runs if run.key not in seen]
    if len(others) < FEW:
        return searched, runs
    total = sum(run.weight for run in given)
    dominant = [run for run in runs if run.key in seen and run.weight > DOMINANT * total]
    return searched, [*_representatives(others, CONFIRMATION_BANDS), *dominant]


def _representatives(runs: list[Run], bands: Sequence[float]) -> list[Run]:
    """The one in the middle of each band, with the band's weight."""
    if len(runs) <= len(bands):
        return runs
    reached = list(accumulate(run.weight for run in runs))
    chosen = defaultdict[int, float](float)
    for low, high in zip((0, *bands), bands, strict=False):
        middle = (low + high) / 2 * reached[-1]
        place = next(place for place, weight in enumerate(reached) if weight >= middle)
        chosen[place] += (high - low) * reached[-1]
    return [replace(runs[place], weight=weight) for place, weight in chosen.items()]
