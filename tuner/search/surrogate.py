"""Predicts any configuration's cost in a metric from the trials so far.

The logarithms of the prompt's part and of the answer's are each a Gaussian process: one effect
for each knob, smaller ones for each pair of knobs, and one for each worker's wandering pace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tuner.core.metrics import FIRST_TOKEN, Metric
from tuner.core.outcome import Sample, Status, Trial
from tuner.core.values import Config
from tuner.knobs import knob
from tuner.knobs.config import harmless
from tuner.search.priors import Priors
from tuner.study.costs import Costs
from tuner.study.study import Study

Array = NDArray[np.float64]

# All on the log scale.
LEVELS, USUAL_LEVEL = (0.015, 0.04, 0.1, 0.22), 0.05
DOUBT_WHEN_BUSY = 0.25
DOUBT_OF_A_GUESS = 0.15
DOUBT_OF_A_PROBE = 0.05
FAULT_EFFECT = 0.5  # a diagnosed fault is expected to cost this, give or take as much
OWN_EFFECT = 0.03  # what a configuration has beyond its knobs and their pairs
PAIR_EFFECT = 3.0  # two knobs with spreads a and b have a joint effect of this times a times b
WANDER_TRIALS = 20
OTHER_MACHINE = 1.0  # so wide that only its own timings of the baseline say how fast it is
MAX_SEEN = 120  # a fit's time grows with the cube of this
SETTLED_AFTER = 60  # trials: from then on one more sample hardly moves the levels of noise
LEVELS_EVERY = 20
# What slows the prompt also slows the answer, so each tells of the other's luck.
_NOISE_SHARED = np.array([[1, 0.5], [0.5, 1]])
_WANDER_SHARED = np.array([[1, 0.9], [0.9, 1]])
_OFFSET_SHARED = np.array([[1, 0.99], [0.99, 1]])
_NIL = 1e-9
_FAILED = (
    Status.CRASHED,
    Status.REFUSED,
    Status.OUT_OF_MEMORY,
    Status.STOPPED_EARLY,
    Status.TRUNCATED,
)


@dataclass(frozen=True)
class Prediction:
    """Two parts of each configuration's cost, and a standard deviation on the log scale."""

    prompt: Array
    answer: Array
    spread: Array

    @property
    def cost(self) -> Array:
        return self.prompt + self.answer


@dataclass(frozen=True)
class _Seen:
    config: Config
    when: float
    machine_id: str
    prompt: float
    answer: float
    doubt: float  # beyond the noise


class Surrogate:
    def __init__(
        self,
        study: Study,
        priors: Priors,
        metric: Metric,
        guessing: bool = True,
        earlier: "Surrogate | None" = None,
    ) -> None:
        """Without `guessing`, the trials that have no time count for nothing.

        An `earlier` fit of the same study, priors and metric spares work that would come out alike.
        """
        self._space, self._priors, self._metric = study.space, priors.about(metric), metric
        self._first_machine = study.trials[0].machine_id
        self._wander_trials = WANDER_TRIALS * len(study.baseline_samples())
        self._values = {
            name: list(dict.fromkeys(self._space.resolved({name: v})[name] for v in listed))
            for name, listed in study.space.parameters().items()
        }
        self._names = list(self._values)
        self._similarity = [self._similarities(name) for name in self._names]
        cures = study.space.cures if metric.timed else {}
        self._faults = {name: study.space.baseline[name] for name in harmless(cures)}
        self._now = study.trials[-1].number + 1
        self._costs: dict[int, float] = {}
        self._expectations: dict[object, tuple[float, float]] = {}
        self._fault_spreads = {name: self._fault_spread(name) for name in self._faults}
        settled = None
        if earlier:
            self._expectations = earlier._expectations
            if self._now > SETTLED_AFTER and self._now % LEVELS_EVERY:
                settled = earlier._levels
        seen = _most_telling(study, metric)
        self._fit(seen, settled)
        if guessing and (guesses := self._guesses(study)):
            self._fit(seen + guesses, settled)

    def predict(self, candidates: Sequence[Config], against: Config | None = None) -> Prediction:
        """At the machine's usual pace. The spread is that of each one's ratio to `against`."""
        asked = [against or self._space.baseline, *candidates]
        encoded, count = self._encode(asked), len(self._when)
        expected, times, variances = self._expected(asked) + self._level, [], []
        for phase in (0, 1):
            part = slice(phase * count, (phase + 1) * count)
            across = self._kernel(encoded, self._known, phase)
            times.append(np.exp(expected[:, phase] + across @ self._weights[part])[1:])
            with_first = self._kernel(encoded, encoded[:, :1], phase)[:, 0]
            apart = across[1:] - across[0]
            explained = ((apart @ self._inverse[part, part]) * apart).sum(1)
            variances.append(np.maximum(2 * (with_first[0] - with_first[1:]) - explained, 1e-8))
        variance = times[0] ** 2 * variances[0] + times[1] ** 2 * variances[1]
        return Prediction(times[0], times[1], np.sqrt(variance) / (times[0] + times[1]))

    def costs(self, trials: Sequence[Trial]) -> Array:
        if new := [trial for trial in trials if trial.number not in self._costs]:
            costs = self.predict([trial.config for trial in new]).cost
            self._costs |= zip((trial.number for trial in new), costs, strict=True)
        return np.array([self._costs[trial.number] for trial in trials])

    def pace(self, machine_id: str, when: float | None = None) -> float:
        """How many times slower than usual a machine was at a trial's number, or is now."""
        moment = np.array([self._now if when is None else when])
        wanders, offsets = self._paces(moment, np.array([machine_id]))
        return float(np.exp(np.mean((self._wander**2 * wanders + offsets) @ self._weights)))

    def _paces(self, when: Array, machine_ids: NDArray[np.str_]) -> tuple[Array, Array]:
        """What those moments share with the samples: wandering, and a machine's lasting offset."""
        together = machine_ids[:, None] == self._machine_ids
        near = np.exp(-abs(when[:, None] - self._when) / self._wander_trials) * together
        apart = OTHER_MACHINE**2 * together * (self._machine_ids != self._first_machine)
        return np.kron(_WANDER_SHARED, near), np.kron(_OFFSET_SHARED, apart)

    def _fit(self, seen: list[_Seen], settled: list[float] | None) -> None:
        """Unless they are settled, takes the levels of noise and wander that explain the most."""
        configs, count = [entry.config for entry in seen], len(seen)
        self._known, self._when = self._encode(configs), np.array([entry.when for entry in seen])
        self._machine_ids = np.array([entry.machine_id for entry in seen])
        logs = np.log([[entry.prompt, max(entry.answer, entry.prompt * _NIL)] for entry in seen])
        surprises = logs - self._expected(configs)
        self._level = surprises[0]
        surprise = (surprises - self._level).T.ravel()
        effects = np.diag([entry.doubt**2 for entry in seen] * 2)
        effects[:count, :count] += self._kernel(self._known, self._known, 0)
        effects[count:, count:] += self._kernel(self._known, self._known, 1)
        wanders, offsets = self._paces(self._when, self._machine_ids)
        effects += offsets

        def covariance(levels: list[float]) -> Array:
            noises = np.kron(_NOISE_SHARED * np.outer(levels[:2], levels[:2]), np.eye(count))
            return np.array(effects + noises + levels[2] ** 2 * wanders)

        def misfit(levels: list[float]) -> float:
            fit = _deviance(covariance(levels), surprise)
            apart = np.log(levels[0] / levels[1]) ** 2
            return float(fit + apart + np.sum(np.log(np.divide(levels, USUAL_LEVEL)) ** 2) / 2)

        levels = settled or [USUAL_LEVEL] * 3  # the prompt's noise, the answer's, and the wander
        for place in () if settled else (2, 1, 0, 2):
            levels = min(([*levels[:place], x, *levels[place + 1 :]] for x in LEVELS), key=misfit)
        self._levels: list[float] = levels
        self.noise, self._wander = max(levels[:2]), levels[2]
        self._inverse = np.linalg.inv(covariance(levels))
        self._weights = self._inverse @ surprise

    def _guesses(self, study: Study) -> list[_Seen]:
        """For trials without a time: what is predicted, but no less than what they showed."""
        failed = [
            trial
            for trial in study.trials
            if not trial.outcome.sample
            and (trial.outcome.gave_up_after or trial.outcome.status in _FAILED)
        ]
        failed = failed[-MAX_SEEN // 3 :]
        if not failed or not self._metric.timed:
            return []
        costs, predicted = Costs.of(study), self.predict([trial.config for trial in failed])
        guesses = []
        for trial, prompt, answer in zip(failed, predicted.prompt, predicted.answer, strict=True):
            if (bound := trial.outcome.gave_up_after) and study.only_speed_counts:
                per_second = study.cost(study.trials[0], self._metric) / study.trials[0].seconds
                scale = 1.15 * bound * per_second / (prompt + answer * costs.short_share)
            else:
                own = study.cost(study.trials[0], self._metric) * study.pace(trial.machine_id)
                scale = 1.3 * own / (prompt + answer)
            scale = max(scale, self.pace(trial.machine_id, trial.number))
            parts = prompt * scale, answer * scale
            guesses.append(
                _Seen(trial.config, trial.number, trial.machine_id, *parts, DOUBT_OF_A_GUESS)
            )
        return guesses

    def _fault_spread(self, name: str) -> float:
        """As large as its expected cost, or one fault's surprise would be blamed on the others."""
        own = self._space.baseline
        faulty, cured = self._expected([own, own | {name: self._space.cures[name]}])
        return max(float(np.max(faulty - cured)), FAULT_EFFECT)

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
        keys = [tuple(config.items()) for config in configs]
        for key, config in zip(keys, configs, strict=True):
            if key not in self._expectations:
                prompt, answer = self._priors.log_times(self._space.resolved(config))
                faults = FAULT_EFFECT * len(self._faults.items() & config.items())
                self._expectations[key] = prompt + faults, answer + faults
        return np.array([self._expectations[key] for key in keys])

    def _kernel(self, rows: NDArray[np.int64], columns: NDArray[np.int64], phase: int) -> Array:
        shape = rows.shape[1], columns.shape[1]
        singles, squares, same = np.zeros(shape), np.zeros(shape), np.ones(shape)
        faults = np.zeros(shape)
        for name, alike, row, column in zip(
            self._names, self._similarity, rows, columns, strict=True
        ):
            effect = self._priors.spread(name)[phase] ** 2 * alike[np.ix_(row, column)]
            singles, squares = singles + effect, squares + effect**2
            same = same * (row[:, None] == column)
            if name in self._faults:  # the baseline's value comes first, and is like no other
                faults += self._fault_spreads[name] ** 2 * ((row[:, None] == 0) == (column == 0))
        pairs = (singles**2 - squares) / 2
        return 0.1 + faults + singles + PAIR_EFFECT**2 * pairs + OWN_EFFECT**2 * same


def _deviance(covariance: Array, values: Array) -> float:
    """Minus twice the log likelihood. With the values as a border, one factoring gives it all."""
    factor = np.linalg.cholesky(np.block([[covariance, values[:, None]], [values, 1 / _NIL**2]]))
    return float(np.sum(factor[-1, :-1] ** 2) + 2 * np.log(factor.diagonal()[:-1]).sum())


@dataclass(frozen=True)
class _Fitted:
    priors: Priors
    samples: tuple[int, int]
    surrogate: Surrogate


_latest: WeakKeyDictionary[Study, dict[str, _Fitted]] = WeakKeyDictionary()


def surrogate_for(study: Study, priors: Priors, metric: Metric | None = None) -> Surrogate:
    """By default of the objective. It is fitted anew only when there is a new sample."""
    metric = metric or study.objective
    samples = len(study.trials), len(study.repeats)
    fits = _latest.setdefault(study, {})
    last = fits.get(metric.name)
    if last and last.priors is not priors:
        last = None
    if not last or last.samples != samples:
        surrogate = Surrogate(study, priors, metric, earlier=last.surrogate if last else None)
        fits[metric.name] = last = _Fitted(priors, samples, surrogate)
    return last.surrogate


def _most_telling(study: Study, metric: Metric) -> list[_Seen]:
    """All samples; of a long study, each machine's baseline, the best and the latest."""
    tried = {trial.number: trial.config for trial in study.trials}
    timed = [
        (t.number, t.number + 0.0, t.machine_id, s) for t in study.trials if (s := t.outcome.sample)
    ]
    timed += [(r.of, r.after + 0.5, r.machine_id, r.sample) for r in study.repeats]
    if len(timed) > MAX_SEEN:
        best = {trial.number for trial in study.admitted()[: MAX_SEEN // 4]}
        anchors = {machine_id: when for of, when, machine_id, _ in timed if not of}
        timed[1:] = sorted(
            timed[1:],
            key=lambda e: (anchors.get(e[2]) == e[1], bool(e[0]) and e[0] in best, e[1]),
            reverse=True,
        )
    return [
        _Seen(tried[of], when, machine_id, *_parts(metric, sample), _doubt(sample))
        for of, when, machine_id, sample in timed[:MAX_SEEN]
    ]


def _doubt(sample: Sample) -> float:
    return max(DOUBT_WHEN_BUSY * sample.noisy, DOUBT_OF_A_PROBE * sample.probed)


def _parts(metric: Metric, sample: Sample) -> tuple[float, float]:
    """A cost, divided between the prompt and the answer."""
    prompt, answer = sample.prompt_seconds, sample.answer_seconds
    if not metric.timed:
        prompt = answer = 1
    elif sample.clients > 1:  # the queue is other requests' prompts and answers
        prompt = max(sum(t.server_prompt_seconds for t in sample.timings), _NIL)
        answer = sum(t.server_answer_seconds for t in sample.timings)
    elif metric is FIRST_TOKEN:
        answer *= 1000 * _NIL
    scale = metric.cost([sample]) / (prompt + answer)
    return prompt * scale, answer * scale
