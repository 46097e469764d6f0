"""Fits the price of each amount of work, and tests it on hardware that the fit hasn't seen."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.gpu.runs import Run
from tuner.estimate.work import Work

DEVICES = ("nvidia", "amd", "apple", "intel", "cpu")
YEARS = (2024, 2025, 2026)
# Where the fit starts. Most amounts are seconds at a nominal rate; the layers are counts.
START = {
    "answer": {
        **{"weights": 1.2, "experts": 1.3, "hbm": 0.3, "unpacking": 2, "attention": 5},
        **{"cache": 1.5, "cache_without_flash": 3, "layers": 5e-5, "expert_layers": 5e-5},
        **{"crossings": 1e-4, "vocabulary": 1e-9, "unquantized": 0.1},
        **{"beyond_reading": 1, "older_layers": 3e-5, "spilled": 0.2},
    },
    "prompt": {
        **{"arithmetic": 1.5, "experts": 2, "attention": 2, "weights": 2, "activations": 200},
        **{"scores": 5, "layers": 1e-4, "sending": 1, "unpacking": 0.2},
    },
}
_READS = ("weights", "experts", "cache")
_USUAL_ERROR = 0.1  # beyond it a figure's pull stops growing, as some reports are plain wrong
# What keeps a price near its start, a make near the others, and an old build near today's.
_PULL_TO_START, _PULL_TOGETHER, _PULL_OF_AGE = 0.02, 0.05, 0.1
_STEPS = 25


class Fitter:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.start = runs, START[runs[0].phase]
        self.keys = [(device, name) for device in DEVICES for name in self.start]
        works = [run.work() for run in runs]
        amounts = np.array([[work.get(key, 0) for key in self.keys] for work in works])
        self.shares = amounts * np.array([run.rate for run in runs])[:, None]
        # A machine with many figures would otherwise speak for its whole make.
        counts = Counter(run.machine for run in runs)
        self.weights = np.array([counts[run.machine] ** -0.5 for run in runs])
        self.years = np.array([YEARS.index(run.year) for run in runs])
        # No memory is read faster than its nominal bandwidth.
        reads = _READS if runs[0].phase == "answer" else ()
        self.floor = np.array([float(name in reads) for _, name in self.keys])
        self.parts, self.pull = self._parts()

    def fit(self, used: np.ndarray) -> np.ndarray:
        """Gauss-Newton on log times. The result has a row of prices for each of YEARS."""
        shares, years, moved = self.shares[used], self.years[used], np.zeros(len(self.pull))
        for _ in range(_STEPS):
            prices = self._prices(moved)[years]
            terms, total = shares * (prices - self.floor), (shares * prices).sum(axis=1)
            slopes = np.zeros((len(terms), len(moved)))
            for year, parts in enumerate(self.parts):
                slopes[years == year] = (terms / total[:, None])[years == year] @ parts
            errors = np.log(total)
            weights = self.weights[used] / np.maximum(abs(errors) / _USUAL_ERROR, 1)
            curvature = slopes.T * weights @ slopes + np.diag(self.pull)
            step = np.linalg.solve(curvature, slopes.T @ (weights * errors) + self.pull * moved)
            moved -= 0.7 * step / max(abs(step).max(), 1)
        return self._prices(moved)

    def prices(self) -> Work:
        """For today's builds."""
        return dict(zip(self.keys, self.fit(np.ones(len(self.runs), bool))[-1], strict=True))

    def fitted(self) -> np.ndarray:
        """Each published speed over the estimate, with prices from all of them."""
        return (self.shares * self.fit(np.ones(len(self.runs), bool))[self.years]).sum(axis=1)

    def held_out(self, groups: Sequence[str]) -> np.ndarray:
        """Each published speed over the estimate, with prices from the other groups alone."""
        ratios, labels = np.zeros(len(self.runs)), np.array(groups)
        for group in set(groups):
            estimates = (self.shares * self.fit(labels != group)[self.years]).sum(axis=1)
            ratios[labels == group] = estimates[labels == group]
        return ratios

    def _prices(self, moved: np.ndarray) -> np.ndarray:
        start = np.array([self.start[name] for _, name in self.keys])
        return self.floor + (start - self.floor) * np.exp(self.parts @ moved)

    def _parts(self) -> tuple[np.ndarray, np.ndarray]:
        """A log price is a sum: a common part, a make's own, and one for an older build."""

        def parts_of(year: int, device: str, name: str) -> dict[tuple, float]:
            older = {(year, device == "cpu", name): _PULL_OF_AGE} if year != YEARS[-1] else {}
            return {(name,): _PULL_TO_START, (device, name): _PULL_TOGETHER} | older

        table = [[parts_of(year, *key) for key in self.keys] for year in YEARS]
        pulls = {part: pull for row in table for parts in row for part, pull in parts.items()}
        marks = [[[part in parts for part in pulls] for parts in row] for row in table]
        return np.array(marks, float), np.array(list(pulls.values()))


def errors(ratios: np.ndarray) -> np.ndarray:
    """Of the estimated speed, as a share of the published one."""
    return abs(1 / ratios - 1)
