"""Gathers the evidence on which a configuration may win: its drift, and the user's own check."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tuner.core.config import Config, answer_changing, describe, key
from tuner.core.evidence import Evidence
from tuner.core.outcome import Drift, TrialFailed
from tuner.core.progress import Progress

FEWEST_POSITIONS = 32
# A few positions carry most of the divergence, so a mean errs low more often than high.
ERRORS_TO_ADMIT, ERRORS_TO_REFUSE = 3, 2


class Meter(Protocol):
    def prepare(self, positions: int) -> None: ...

    def measure(self, config: Config, positions: int) -> Drift: ...


class Guard:
    def __init__(
        self,
        evidence: Evidence,
        changed: Callable[[], None],
        references: Sequence[Config],
        meter_for: Callable[[Config], Meter],
        progress: Progress,
        check: Callable[[Config], str] | None = None,
    ) -> None:
        """`references` come most precise first. `check` gives the reason for a failure."""
        self.evidence, self._changed, self._progress = evidence, changed, progress
        self._references, self._meter_for, self._check = references, meter_for, check
        self._meter: Meter | None = None

    def examine(self, config: Config, *, exactly: bool = False) -> bool:
        """Whether it may win. Unless `exactly`, one with the same lossy changes speaks for it."""
        evidence = self.evidence
        if evidence.limits.max_drift is not None and (exactly or evidence.lossy(config)):
            subject = config if exactly else evidence.witness(config) or config
            while (positions := self._positions_wanted(subject)) and not self._given_up(subject):
                self._measure(subject, positions)
                self._changed()
        return evidence.admits(config)

    def passes_check(self, config: Config) -> bool:
        if self._check and key(config) not in self.evidence.checks:
            self._progress.stage("Running your check")
            self.evidence.checks[key(config)] = self._check(config)
            self._changed()
        return not self.evidence.checks.get(key(config))

    def record_failure(self, config: Config, failure: TrialFailed) -> None:
        self.evidence.failures[key(config)] = failure.status, f"when run again, {failure}"
        self._changed()

    def _given_up(self, config: Config) -> bool:
        return bool(self.evidence.blind) or key(config) in self.evidence.unmeasurable

    def _positions_wanted(self, config: Config) -> int:
        drift, limit = self.evidence.drifts.get(key(config)), self.evidence.limits.max_drift
        if drift is None or limit is None:
            return FEWEST_POSITIONS
        beyond, error = self.evidence.excess(drift)
        near = beyond - ERRORS_TO_REFUSE * error < limit < beyond + ERRORS_TO_ADMIT * error
        if not near or drift.exhausted or config == self.evidence.baseline:
            return 0
        return 2 * max(len(drift.divergences), FEWEST_POSITIONS)

    def _measure(self, config: Config, positions: int) -> None:
        evidence, baseline = self.evidence, self.evidence.baseline
        subject = describe(evidence.lossy(config)) or "the winner"
        self._progress.stage(f"Comparing answers at {positions} positions: {subject}")
        if not (meter := self._ready_meter()):
            return
        try:
            own = evidence.drifts.get(key(baseline))
            # A reference that is only placed otherwise is no better than the baseline.
            is_better = answer_changing(evidence.reference or {}) != answer_changing(baseline)
            if is_better and (not own or len(own.divergences) < positions):
                evidence.drifts[key(baseline)] = meter.measure(baseline, positions)
            evidence.drifts[key(config)] = meter.measure(config, positions)
        except TrialFailed as failure:
            evidence.unmeasurable[key(config)] = str(failure)

    def _ready_meter(self) -> Meter | None:
        evidence, reason = self.evidence, ""
        # A resumed study keeps its reference while that still loads.
        references = sorted(self._references, key=lambda config: config != evidence.reference)
        for reference in [] if self._meter else references:
            meter = self._meter_for(reference)
            try:
                meter.prepare(FEWEST_POSITIONS)
            except TrialFailed as failure:
                reason = str(failure)
                continue
            if reference != evidence.reference:
                evidence.reference, evidence.drifts = reference, {}
            self._meter = meter
            break
        if not self._meter:
            evidence.blind = reason
            self._progress.warn(blind_warning(reason))
        return self._meter


def blind_warning(reason: str) -> str:
    return (
        f"Drift can't be measured: {reason}. Changes that may alter the answers can win only "
        "under --max-drift off."
    )
