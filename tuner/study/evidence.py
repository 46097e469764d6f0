"""What is known about each configuration's answers, and its failures after the search."""

import functools
import math
from dataclasses import dataclass, field, replace
from statistics import fmean

from tuner.core.decision import Price
from tuner.core.outcome import Drift, Status
from tuner.core.requirement import Requirement
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.knobs.config import key

DEFAULT_MAX_DRIFT = 0.01
DRIFT_FORMULA = 2  # The first formula gave no drift to two lists with nothing in common.


@dataclass(frozen=True)
class Limits:
    max_drift: float | None = DEFAULT_MAX_DRIFT  # None turns the guard off
    check: str = ""  # the hash of the user's command
    requirements: tuple[Requirement, ...] = ()
    min_context: int = 0  # With 0, a winner keeps the context that the study began with.

    def __str__(self) -> str:
        drift = "off" if self.max_drift is None else f"{self.max_drift:g}"
        check = [f"a --check with the hash {self.check}"] if self.check else []
        context = [f"--min-context {self.min_context}"] if self.min_context else []
        return ", ".join([f"--max-drift {drift}", *context, *check, *map(str, self.requirements)])

    def accepting(self, price: Price, limit: float) -> "Limits":
        if price is Price.CONTEXT:
            return replace(self, min_context=int(limit))
        return replace(self, max_drift=limit)


@dataclass
class Evidence:
    """Its dictionaries are keyed by the exact configuration that was examined."""

    baseline: Config
    limits: Limits = Limits()
    drift_unavailable: str = ""  # why drift can't be measured at all
    reference: Config | None = None
    drifts: dict[str, Drift] = field(default_factory=dict)
    unmeasurable: dict[str, str] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)  # why it failed; empty for a pass
    failures: dict[str, tuple[Status, str]] = field(default_factory=dict)  # after the search
    sanity: dict[str, str] = field(default_factory=dict)  # as in `checks`
    # These are as in `checks` too, but keyed by the changes that can harm other models.
    harms: dict[str, str] = field(default_factory=dict)
    drift_formula: int = 1

    def lossy(self, config: Config) -> Config:
        return configs.lossy_changes(config, self.baseline)

    def harmful(self, config: Config) -> Config:
        """The changes that could harm the server's other models."""
        changed = configs.changes(config, self.baseline)
        return {name: value for name, value in changed.items() if configs.harms({name: value})}

    def harm(self, config: Config) -> str:
        failed = ((configs.from_key(name), why) for name, why in self.harms.items() if why)
        return next((why for part, why in failed if part.items() <= config.items()), "")

    def witness(self, config: Config) -> Config | None:
        """The examined configuration that speaks for this one: itself, or one as lossy."""
        if key(config) in self.drifts:
            return config
        if not self.lossy(config):
            return None
        combination = configs.answer_changing(config)
        alike = [name for name in self.drifts if _combination(name) == combination]
        best = max(alike, key=lambda name: len(self.drifts[name].divergences), default=None)
        return configs.from_key(best) if best else None

    def drift(self, config: Config) -> Drift | None:
        witness = self.witness(config)
        return self.drifts[key(witness)] if witness else None

    def excess(self, drift: Drift) -> tuple[float, float]:
        """Drift beyond the baseline's own at the same positions, and its standard error."""
        own = self.drifts.get(key(self.baseline)) if self.reference != self.baseline else None
        floor = own.divergences if own else [0.0] * len(drift.divergences)
        beyond = [a - b for a, b in zip(drift.divergences, floor, strict=False)]
        mean, count = fmean(beyond), len(beyond)
        return mean, math.dist(beyond, [mean] * count) / math.sqrt(count * max(count - 1, 1))

    def admitting_drift(self, drift: Drift) -> float:
        """A limit that admits it with a margin, since a winner's own drift is measured anew."""
        beyond, error = self.excess(drift)
        step = 10.0 ** (math.floor(math.log10(beyond + 3 * error)) - 1)
        return float(f"{math.ceil((beyond + 3 * error) / step) * step:.2g}")

    def why_unmeasurable(self, config: Config) -> str:
        combination = configs.answer_changing(config)
        alike = (
            why for name, why in self.unmeasurable.items() if _combination(name) == combination
        )
        return self.drift_unavailable or next(alike, "")

    def setbacks(self) -> list[str]:
        """The configurations that failed after the search, other than by missing a limit."""
        return [n for n, (status, _) in self.failures.items() if status is not Status.OVER_LIMIT]

    def begin_run(self, limits: Limits, drift_unavailable: str) -> None:
        """Each run gives a new chance to what failed before, and to what other limits refused."""
        # The user's check and their other models can change while the command stays the same.
        self.checks, self.harms = {}, {}
        if self.drift_formula != DRIFT_FORMULA:
            self.drifts, self.drift_formula = {}, DRIFT_FORMULA
        if limits.requirements != self.limits.requirements:
            self.failures = {}
        for name in self.setbacks():
            del self.failures[name]
        self.unmeasurable = {}
        self.limits = limits
        self.drift_unavailable = drift_unavailable


@functools.lru_cache(maxsize=256)
def _combination(name: str) -> Config:
    return configs.answer_changing(configs.from_key(name))
