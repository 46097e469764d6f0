"""What is known about each configuration's answers, and whether that lets it win."""

import functools
import json
import math
from dataclasses import dataclass, field
from statistics import fmean

from tuner.core import config as configs
from tuner.core.config import Config, key
from tuner.core.outcome import Drift, Status
from tuner.core.requirement import Requirement

DEFAULT_MAX_DRIFT = 0.01


@dataclass(frozen=True)
class Limits:
    max_drift: float | None = DEFAULT_MAX_DRIFT  # None turns the guard off
    check: str = ""  # the hash of the user's command
    requirements: tuple[Requirement, ...] = ()

    def __str__(self) -> str:
        drift = "off" if self.max_drift is None else f"{self.max_drift:g}"
        check = [f"a --check with the hash {self.check}"] if self.check else []
        return ", ".join([f"--max-drift {drift}", *check, *map(str, self.requirements)])


@dataclass
class Evidence:
    """Its dictionaries are keyed by the exact configuration that was examined."""

    baseline: Config
    limits: Limits = Limits()
    blind: str = ""  # why drift can't be measured at all
    reference: Config | None = None
    drifts: dict[str, Drift] = field(default_factory=dict)
    unmeasurable: dict[str, str] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)  # why it failed; empty for a pass
    failures: dict[str, tuple[Status, str]] = field(default_factory=dict)  # after the search

    def lossy(self, config: Config) -> Config:
        return configs.lossy_changes(config, self.baseline)

    def witness(self, config: Config) -> Config | None:
        """The examined configuration that speaks for this one: itself, or one as lossy."""
        if key(config) in self.drifts:
            return config
        if not self.lossy(config):
            return None
        combination = configs.answer_changing(config)
        alike = [name for name in self.drifts if _combination(name) == combination]
        best = max(alike, key=lambda name: len(self.drifts[name].divergences), default=None)
        return json.loads(best) if best else None

    def drift(self, config: Config) -> Drift | None:
        witness = self.witness(config)
        return self.drifts[key(witness)] if witness else None

    def excess(self, drift: Drift) -> tuple[float, float]:
        """Drift beyond the baseline's own at the same positions, and its standard error."""
        own = self.drifts.get(key(self.baseline)) if self.reference != self.baseline else None
        floor = own.divergences if own else [0.0] * len(drift.divergences)
        beyond = [a - b for a, b in zip(drift.divergences, floor, strict=False)]
        mean, count = fmean(beyond), len(beyond)
        return mean, math.dist(beyond, [mean] * count) / math.sqrt(count * (count - 1))

    def why_unmeasurable(self, config: Config) -> str:
        combination = configs.answer_changing(config)
        alike = (
            why for name, why in self.unmeasurable.items() if _combination(name) == combination
        )
        return self.blind or next(alike, "")

    def awaits_guard(self, config: Config) -> bool:
        """True for a lossy configuration that may win only once its drift is measured."""
        guarded = self.limits.max_drift is not None and bool(self.lossy(config))
        return guarded and not self.witness(config) and not self.why_unmeasurable(config)

    def refusal(self, config: Config) -> tuple[Status, str] | None:
        if config == self.baseline:
            return None
        if failure := self.failures.get(key(config)):
            return failure
        if reason := self.checks.get(key(config)):
            return Status.FAILED_CHECK, reason
        if self.limits.max_drift is None:
            return None
        if drift := self.drift(config):
            beyond = self.excess(drift)[0]
            if beyond > self.limits.max_drift:
                limit = f"{self.limits.max_drift:g}"
                return Status.DRIFTED, f"drift {beyond:.3g} beyond the baseline's is over {limit}"
        elif self.lossy(config) and (reason := self.why_unmeasurable(config)):
            return Status.UNGUARDED, f"its drift can't be measured: {reason}"
        return None

    def admits(self, config: Config) -> bool:
        return not self.refusal(config) and not self.awaits_guard(config)


@functools.lru_cache(maxsize=256)
def _combination(name: str) -> Config:
    return configs.answer_changing(json.loads(name))
