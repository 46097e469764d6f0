"""Predicts any configuration's cost in a metric from the trials so far.

The logarithms of the prompt's part and of the answer's are each a Gaussian process: one effect
for each knob, smaller ones for each pair of knobs, and one for each worker's wandering pace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner.core.metrics import Metric
from tuner.core.values import Config
from tuner.knobs import knob
from tuner.knobs.config import drafting, harmless
from tuner.search.points import NIL, Point, guessed_points, timed_points, untimed
from tuner.search.priors import Priors
from tuner.study.study import Study

Array = NDArray[np.float64]

# All of these are standard deviations on the log scale.
_NOISE_LEVELS = (0.015, 0.03, 0.06, 0.12, 0.22)
FAULT_EFFECT = 0.5  # A diagnosed fault is expected to cost this, give or take as much.
OWN_EFFECT = 0.02  # A configuration has this beyond its knobs and their pairs.
PAIR_EFFECT = 2.0  # Two knobs with spreads a and b have a joint effect of this times a times b.
_OTHER_MACHINE = 1.0  # It is so wide that only its own timings say how fast a machine is.
_WANDER_LOADS = 20
_SIZES_APART = 0.2  # Weights whose log sizes differ by less than this are about as fast.
# A fit looks for the levels of noise anew once the points have grown by this share.
_LEVELS_GROWTH = 1.15
# What slows the prompt also slows the answer, so each tells of the other's luck.
_NOISE_SHARED = np.array([[1, 0.5], [0.5, 1]])
_WANDER_SHARED = np.array([[1, 0.9], [0.9, 1]])
_OFFSET_SHARED = np.array([[1, 0.99], [0.99, 1]])


class _Levels(NamedTuple):
    """These are fitted to the study, and the defaults are what is usual."""

    prompt: float = 0.07
    answer: float = 0.07
    wander: float = 0.07
    luck: float = 0.15  # The words of one answer do this to the pace of every drafter.
    scale: float = 1.0  # The knobs' effects are this many times as large as their priors say.

    @property
    def noises(self) -> Array:
        return np.asarray(_NOISE_SHARED * np.outer(self[:2], self[:2]))


_SCALES = (1.0, 2.5, 8.0)
_FIRMNESS = np.array([1.5, 1.5, 1.5, 0.5, 2])  # The fit keeps each level this close to the usual.


@dataclass(frozen=True)
class Prediction:
    """Two parts of each configuration's cost, and a standard deviation on the log scale."""

    prompt: Array
    answer: Array
    spread: Array

    @property
    def cost(self) -> Array:
        return self.prompt + self.answer

    @property
    def shares(self) -> Array:
        """They have a row for the prompt, and one for the answer."""
        return np.array([self.prompt, self.answer]) / self.cost


@dataclass(frozen=True)
class Lead:
    """The log ratio by which one configuration is better than another."""

    mean: float
    spread: float

    def at(self, deviations: float) -> float:
        return self.mean + deviations * self.spread


class Surrogate:
    def __init__(
        self, study: Study, priors: Priors, metric: Metric, earlier: "Surrogate | None" = None
    ) -> None:
        """An `earlier` fit of the same study, priors and metric spares repeated work."""
        self._space, self._priors = study.space, priors.about(metric)
        self._first_machine = study.trials[0].machine_id
        self._wander_loads = _WANDER_LOADS * len(study.baseline_samples())
        self._values = {
            name: list(dict.fromkeys(self._space.resolved({name: v})[name] for v in listed))
            for name, listed in study.space.parameters().items()
        }
        self._names = list(self._values)
        self._similarity = [self._similarities(name) for name in self._names]
        cures = study.space.cures if metric.timed else {}
        self._faults = {name: study.space.baseline[name] for name in harmless(cures)}
        self.size = len(study.measurements)
        self._expectations: dict[object, tuple[float, float, bool]] = (
            earlier._expectations if earlier else {}
        )
        self._fault_spreads = {name: self._fault_spread(name) for name in self._faults}
        self._levels, self._levels_from, self._are_levels_known = _Levels(), self.size, False
        if earlier and self.size < _LEVELS_GROWTH * earlier._levels_from:
            self._levels, self._levels_from = earlier._levels, earlier._levels_from
            self._are_levels_known = True
        points = timed_points(study, metric)
        self._fit(points)
        if failed := untimed(study, metric):
            predicted = self.predict([each.config for _, each in failed])
            paces = [self.pace(each.machine_id, when) for when, each in failed]
            parts = zip(predicted.prompt, predicted.answer, paces, strict=True)
            self._fit(points + guessed_points(study, metric, failed, list(parts)))

    @property
    def noise(self) -> float:
        """It is that of one timing of the baseline."""
        shares = self.predict([self._space.baseline]).shares[:, 0]
        return float(np.sqrt(shares @ self._levels.noises @ shares))

    def predict(self, candidates: Sequence[Config], against: Config | None = None) -> Prediction:
        """At the machine's usual pace. The spread is that of each one's ratio to `against`."""
        asked = [against or self._space.baseline, *candidates]
        encoded, count = self._encode(asked), len(self._when)
        across = [self._kernel(encoded, self._known, phase) for phase in (0, 1)]
        shifts = [each @ w for each, w in zip(across, self._weights.reshape(2, count), strict=True)]
        times = np.exp((self._expected(asked)[:, :2] + self._level).T + shifts)
        shares = times[:, 1:] / times[:, 1:].sum(0)
        with_first = np.array([self._kernel(encoded, encoded[:, :1], p)[:, 0] for p in (0, 1)])
        prior = (shares**2 * 2 * (with_first[:, :1] - with_first[:, 1:])).sum(0)
        apart = np.hstack([shares[p, :, None] * (across[p][1:] - across[p][0]) for p in (0, 1)])
        variance = prior - ((apart @ self._inverse) * apart).sum(1)
        return Prediction(times[0, 1:], times[1, 1:], np.sqrt(np.maximum(variance, 1e-8)))

    def lead(self, config: Config, over: Config) -> Lead:
        predicted = self.predict([over, config], against=over)
        return Lead(float(np.log(predicted.cost[0] / predicted.cost[1])), predicted.spread[1])

    def shifts(
        self, timed: Sequence[Config], seeds: Sequence[int], others: Sequence[Config], machine: str
    ) -> Array:
        """How far one surprising timing of each would move the log costs.

        There is a row for each of `timed`. Its columns are the others, and last itself.
        """
        asked = [*timed, *others]
        encoded, shares, count = self._encode(asked), self.predict(asked).shares, len(timed)
        kernels = [self._kernel(encoded, self._known, phase) for phase in (0, 1)]
        across = np.hstack([shares[p, :, None] * kernels[p] for p in (0, 1)])
        own = shares[:, :count]
        # A timing also holds the machine's pace, the noise, and for a drafter its answer's luck.
        wanders, offsets = self._paces(np.array([self.size]), np.array([machine]))
        drafts = self._expected(timed)[:, 2]
        observed = across[:count] + own.T @ (self._levels.wander**2 * wanders + offsets)
        same_seed = np.where(drafts, seeds, -2)[:, None] == self._seeds
        observed[:, len(self._when) :] += own[1, :, None] * self._levels.luck**2 * same_seed
        luck = self._levels.noises + _WANDER_SHARED * self._levels.wander**2
        luck += _OFFSET_SHARED * _OTHER_MACHINE**2 * (machine != self._first_machine)
        tops = np.array([self._kernel(encoded[:, :1], encoded[:, :1], p)[0] for p in (0, 1)])
        with_itself = (own**2 * tops).sum(0)
        with_others = sum(
            np.outer(own[p], shares[p, count:])
            * self._kernel(encoded[:, :count], encoded[:, count:], p)
            for p in (0, 1)
        )
        explained = observed @ self._inverse
        variance = (
            with_itself + (own * (luck @ own)).sum(0) + drafts * (own[1] * self._levels.luck) ** 2
        )
        variance -= (explained * observed).sum(1)
        moves = np.column_stack(
            [
                with_others - explained @ across[count:].T,
                with_itself - (explained * across[:count]).sum(1),
            ]
        )
        return np.asarray(moves / np.sqrt(np.maximum(variance, 1e-8))[:, None])

    def pace(self, machine_id: str, when: float | None = None) -> float:
        """How many times slower than usual a machine was at a measurement's place, or is now."""
        moment = np.array([self.size if when is None else when])
        wanders, offsets = self._paces(moment, np.array([machine_id]))
        return float(np.exp(np.mean((self._levels.wander**2 * wanders + offsets) @ self._weights)))

    def _paces(self, when: Array, machine_ids: NDArray[np.str_]) -> tuple[Array, Array]:
        """What those moments share with the points: wandering, and a machine's lasting offset."""
        together = machine_ids[:, None] == self._machine_ids
        near = np.exp(-abs(when[:, None] - self._when) / self._wander_loads) * together
        apart = _OTHER_MACHINE**2 * together * (self._machine_ids != self._first_machine)
        return np.kron(_WANDER_SHARED, near), np.kron(_OFFSET_SHARED, apart)

    def _fit(self, points: list[Point]) -> None:
        """Unless they are known, it takes the levels that explain the most."""
        configs, count = [point.config for point in points], len(points)
        self._known, self._when = self._encode(configs), np.array([point.when for point in points])
        self._machine_ids = np.array([point.machine_id for point in points])
        expected = self._expected(configs)
        self._seeds = np.where(expected[:, 2], [point.seed for point in points], -1)
        logs = np.log([[point.prompt, max(point.answer, point.prompt * NIL)] for point in points])
        surprises = logs - expected[:, :2]
        self._level = np.median(surprises, axis=0)
        surprise = (surprises - self._level).T.ravel()
        self._scale, effects = 1.0, np.zeros((2 * count, 2 * count))
        effects[:count, :count] = self._kernel(self._known, self._known, 0)
        effects[count:, count:] = self._kernel(self._known, self._known, 1)
        same_seed = (self._seeds[:, None] == self._seeds) & (self._seeds >= 0)
        lucks = np.kron([[0, 0], [0, 1]], same_seed)
        wanders, offsets = self._paces(self._when, self._machine_ids)
        fixed = offsets + np.diag([point.doubt**2 for point in points] * 2)

        def covariance(levels: _Levels) -> Array:
            noises = np.kron(levels.noises, np.eye(count))
            varying = levels.wander**2 * wanders + levels.luck**2 * lucks
            return np.array(fixed + levels.scale**2 * effects + noises + varying)

        def misfit(levels: _Levels) -> float:
            apart = np.log(levels.prompt / levels.answer) ** 2
            unusual = np.sum(np.log(np.divide(levels, _Levels())) ** 2 * _FIRMNESS)
            return float(_deviance(covariance(levels), surprise) + apart + unusual)

        if not self._are_levels_known:
            self._levels, self._are_levels_known = _Levels(), True
            for name in ("scale", "wander", "answer", "prompt") * 2 + ("luck",) * bool(
                same_seed.any()
            ):
                steps = _SCALES if name == "scale" else _NOISE_LEVELS
                self._levels = min((self._levels._replace(**{name: x}) for x in steps), key=misfit)
        levels, self._scale = self._levels, self._levels.scale
        self._inverse = np.linalg.inv(covariance(levels))
        self._weights = self._inverse @ surprise

    def _fault_spread(self, name: str) -> float:
        """As large as its expected cost, or one fault's surprise would be blamed on the others."""
        own = self._space.baseline
        faulty, cured = self._expected([own, own | {name: self._space.cures[name]}])[:, :2]
        return max(float(np.max(faulty - cured)), FAULT_EFFECT)

    def _similarities(self, name: str) -> Array:
        """Numbers and sizes are like their neighbours, and other choices like nothing else."""
        values = self._values[name]
        if name == "quantization":
            sizes = np.array([self._priors.log_size(str(value)) for value in values])
            alike = np.exp(-0.5 * ((sizes[:, None] - sizes) / _SIZES_APART) ** 2)
            return np.asarray(0.8 * alike + 0.2 * np.eye(len(values)))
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
        """Each row has the prior's two log times, and whether the configuration drafts."""
        keys = [tuple(config.items()) for config in configs]
        for key, config in zip(keys, configs, strict=True):
            if key not in self._expectations:
                prompt, answer = self._priors.log_times(self._space.resolved(config))
                faults = FAULT_EFFECT * len(self._faults.items() & config.items())
                self._expectations[key] = prompt + faults, answer + faults, bool(drafting(config))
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
        effects = 0.1 + faults + singles + PAIR_EFFECT**2 * pairs + OWN_EFFECT**2 * same
        return self._scale**2 * effects


def _deviance(covariance: Array, values: Array) -> float:
    """Minus twice the log likelihood. With the values as a border, one factoring gives it all."""
    factor = np.linalg.cholesky(np.block([[covariance, values[:, None]], [values, 1 / NIL**2]]))
    return float(np.sum(factor[-1, :-1] ** 2) + 2 * np.log(factor.diagonal()[:-1]).sum())


class Surrogates:
    """A study's surrogates, each fitted anew only when there is a new measurement."""

    def __init__(self, study: Study, priors: Priors) -> None:
        self.study, self.priors = study, priors
        self._fits: dict[str, Surrogate] = {}

    def __call__(self, metric: Metric | None = None) -> Surrogate:
        """By default, it is that of the objective."""
        metric = metric or self.study.objective
        last = self._fits.get(metric.name)
        if not last or last.size != len(self.study.measurements):
            last = self._fits[metric.name] = Surrogate(self.study, self.priors, metric, last)
        return last
