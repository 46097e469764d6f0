"""Predicts any configuration's time from the trials so far.

The logarithms of the prompt's time and of the answer's are each a Gaussian process: one effect
for each knob, smaller ones for each pair of knobs, and one for a machine whose pace wanders.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tuner.core.config import Config
from tuner.core.knobs import knob
from tuner.core.outcome import Sample, Status
from tuner.search.priors import Priors
from tuner.study.costs import Costs
from tuner.study.study import Study

Array = NDArray[np.float64]

# All on the log scale.
NOISES, USUAL_NOISE = (0.015, 0.03, 0.06, 0.12), 0.05
DOUBT_WHEN_BUSY = 0.25
DOUBT_OF_A_GUESS = 0.15
OWN_EFFECT = 0.015  # what a configuration has beyond its knobs and their pairs
PAIR_EFFECT = 3.0  # two knobs with spreads a and b have a joint effect of this times a times b
WANDER, WANDER_TRIALS = 0.6, 12  # as a share of the noise
_FAILED = (Status.CRASHED, Status.OUT_OF_MEMORY, Status.STOPPED_EARLY, Status.TRUNCATED)


@dataclass(frozen=True)
class Prediction:
    """Seconds for each configuration, and a standard deviation on the log scale."""

    prompt: Array
    answer: Array
    spread: Array

    @property
    def seconds(self) -> Array:
        return self.prompt + self.answer


@dataclass(frozen=True)
class _Seen:
    config: Config
    when: int
    prompt: float
    answer: float
    doubt: float  # beyond the noise


class Surrogate:
    def __init__(self, study: Study, priors: Priors) -> None:
        self._space, self._priors = study.space, priors
        self._values = {
            name: list(dict.fromkeys(self._space.resolved({name: v})[name] for v in listed))
            for name, listed in study.space.parameters().items()
        }
        self._names = list(self._values)
        self._similarity = [self._similarities(name) for name in self._names]
        timed = [(t.config, t.number, t.outcome.sample) for t in study.trials if t.outcome.sample]
        timed += [(self._space.baseline, when, sample) for when, sample in study.retimings]
        self._seen = [_from_sample(*entry) for entry in timed]
        self._seen += self._guesses(study)

    def predict(self, candidates: Sequence[Config], against: Config | None = None) -> Prediction:
        """The spread is that of each candidate's ratio to `against`, or else to the baseline."""
        asked = [against or self._space.baseline, *candidates]
        known = [seen.config for seen in self._seen]
        ours, theirs = self._encode(known), self._encode(asked)
        logs = np.log([[seen.prompt, max(seen.answer, 1e-6)] for seen in self._seen])
        surprises = logs - self._expected(known)
        expected = self._expected(asked) + surprises[0]
        times, variances = [], []
        for phase in (0, 1):
            surprise = surprises[:, phase] - surprises[0, phase]
            among, across = self._kernel(ours, ours, phase), self._kernel(theirs, ours, phase)
            inverse = np.linalg.inv(self._with_noise(among, surprise))
            times.append(np.exp(expected[:, phase] + across @ inverse @ surprise)[1:])
            apart = across[1:] - across[0]
            before = 2 * (among[0, 0] - self._kernel(theirs[:, 1:], theirs[:, :1], phase)[:, 0])
            variances.append(np.maximum(before - ((apart @ inverse) * apart).sum(1), 1e-8))
        variance = times[0] ** 2 * variances[0] + times[1] ** 2 * variances[1]
        return Prediction(times[0], times[1], np.sqrt(variance) / (times[0] + times[1]))

    def _with_noise(self, among: Array, surprise: Array) -> Array:
        """Adds the level of noise that best explains the trials."""
        when = np.array([seen.when for seen in self._seen])
        wander = WANDER**2 * np.exp(-(((when[:, None] - when) / WANDER_TRIALS) ** 2))
        doubts = np.array([seen.doubt for seen in self._seen])

        def covariance(noise: float) -> Array:
            return np.array(among + noise**2 * wander + np.diag(noise**2 + doubts**2))

        def misfit(noise: float) -> float:
            matrix = covariance(noise)
            fit = surprise @ np.linalg.solve(matrix, surprise) + np.linalg.slogdet(matrix)[1]
            return float(fit + 2 * np.log(noise / USUAL_NOISE) ** 2)

        return covariance(min(NOISES, key=misfit))

    def _guesses(self, study: Study) -> list[_Seen]:
        """For trials without a time: what is predicted, but no less than what they showed."""
        failed = [
            trial
            for trial in study.trials
            if not trial.outcome.sample
            and (trial.outcome.gave_up_after or trial.outcome.status in _FAILED)
        ]
        if not failed:
            return []
        costs, predicted = Costs.of(study), self.predict([trial.config for trial in failed])
        guesses = []
        for trial, prompt, answer in zip(failed, predicted.prompt, predicted.answer, strict=True):
            if bound := trial.outcome.gave_up_after:
                scale = 1.15 * bound / (prompt + answer * costs.short_share)
            else:
                scale = 1.3 * study.trials[0].seconds / (prompt + answer)
            scale = max(scale, 1)
            guesses.append(
                _Seen(trial.config, trial.number, prompt * scale, answer * scale, DOUBT_OF_A_GUESS)
            )
        return guesses

    def _similarities(self, name: str) -> Array:
        """Numbers are like their neighbours; other choices are like nothing else."""
        values = self._values[name]
        numbers = sorted(value for value in values if isinstance(value, int) and value >= 0)
        if knob(name).type is not int:
            return np.eye(len(values))
        ranks = np.array(
            [numbers.index(v) if v in numbers else -1e3 * (1 + i) for i, v in enumerate(values)]
        )
        return np.array(np.exp(-0.5 * ((ranks[:, None] - ranks) / (len(values) / 3)) ** 2))

    def _encode(self, configs: Sequence[Config]) -> NDArray[np.int64]:
        columns = []
        for name in self._names:
            index = {value: place for place, value in enumerate(self._values[name])}
            default = self._space.defaults.get(name)
            columns.append([index[default if c[name] is None else c[name]] for c in configs])
        return np.array(columns, dtype=np.int64).reshape(len(self._names), len(configs))

    def _expected(self, configs: Sequence[Config]) -> Array:
        return np.array([self._priors.log_times(self._space.resolved(c)) for c in configs])

    def _kernel(self, rows: NDArray[np.int64], columns: NDArray[np.int64], phase: int) -> Array:
        shape = rows.shape[1], columns.shape[1]
        singles, squares, same = np.zeros(shape), np.zeros(shape), np.ones(shape)
        for name, alike, row, column in zip(
            self._names, self._similarity, rows, columns, strict=True
        ):
            effect = self._priors.spread(name)[phase] ** 2 * alike[np.ix_(row, column)]
            singles, squares = singles + effect, squares + effect**2
            same = same * (row[:, None] == column)
        pairs = (singles**2 - squares) / 2
        return 0.1 + singles + PAIR_EFFECT**2 * pairs + OWN_EFFECT**2 * same


def _from_sample(config: Config, when: int, sample: Sample) -> _Seen:
    doubt = DOUBT_WHEN_BUSY if sample.noisy else 0
    return _Seen(config, when, sample.prompt_seconds, sample.answer_seconds, doubt)
