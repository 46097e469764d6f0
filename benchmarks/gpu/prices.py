"""Fits the price of each amount of work, and tests it on hardware that the fit hasn't seen."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.gpu.runs import Run
from tuner.estimate.work import Work

DEVICES = ("nvidia", "amd", "apple", "intel", "cpu")
# Where the fit starts. Most amounts are seconds at a nominal rate; the layers are counts.
START = {
    "answer": {
        **{"weights": 1.1, "experts": 1.2, "hbm": 0.3, "unpacking": 5, "attention": 5},
        **{"cache": 1.2, "cache_without_flash": 3, "layers": 5e-5, "expert_layers": 5e-5},
        **{"crossings": 1e-4, "vocabulary": 1e-9},
    },
    "prompt": {
        **{"arithmetic": 1.5, "experts": 2, "attention": 2, "weights": 2, "activations": 200},
        **{"scores": 5, "layers": 1e-4, "sending": 1},
    },
}
_USUAL_ERROR = 0.1  # beyond it a figure's pull stops growing, as some reports are plain wrong
_PULL_TO_START, _PULL_TOGETHER = 0.003, 0.03  # the second keeps a make near the others
_STEPS = 60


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

    def fit(self, used: np.ndarray) -> np.ndarray:
        """Gauss-Newton on log times. A log price is the sum of a common part and a make's own."""
        count, shares = len(self.start), self.shares[used]
        parts = np.hstack([np.tile(np.eye(count), (len(DEVICES), 1)), np.eye(len(self.keys))])
        pull = np.array([_PULL_TO_START] * count + [_PULL_TOGETHER] * len(self.keys))
        start, moved = np.tile(list(self.start.values()), len(DEVICES)), np.zeros(len(pull))
        for _ in range(_STEPS):
            terms = shares * start * np.exp(parts @ moved)
            total = terms.sum(axis=1)
            errors, slopes = np.log(total), terms / total[:, None] @ parts
            weights = self.weights[used] / np.maximum(abs(errors) / _USUAL_ERROR, 1)
            curvature = slopes.T * weights @ slopes + np.diag(pull)
            step = np.linalg.solve(curvature, slopes.T @ (weights * errors) + pull * moved)
            moved -= np.clip(step, -0.5, 0.5) * 0.7
        return start * np.exp(parts @ moved)

    def prices(self) -> Work:
        return dict(zip(self.keys, self.fit(np.ones(len(self.runs), bool)), strict=True))

    def held_out(self, groups: Sequence[str]) -> np.ndarray:
        """Each published speed over the estimate, with prices from the other groups alone."""
        ratios, labels = np.zeros(len(self.runs)), np.array(groups)
        for group in set(groups):
            ratios[labels == group] = self.shares[labels == group] @ self.fit(labels != group)
        return ratios


def errors(ratios: np.ndarray) -> np.ndarray:
    """Of the estimated speed, as a share of the published one."""
    return abs(1 / ratios - 1)
