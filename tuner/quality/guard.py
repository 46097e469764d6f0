"""Gathers the evidence on which a configuration may win: its drift, and the user's own check."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from tuner.core.outcome import PASSING, Drift, Status, TrialFailed
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs.config import answer_changing, describe, key
from tuner.measure.retries import with_retry
from tuner.study.eligibility import rule_on_config
from tuner.study.evidence import Evidence

MIN_POSITIONS = 32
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
        return rule_on_config(config, evidence).may_win

    def examine_baseline(self) -> None:
        """Only a more precise reference can show what the user's own settings cost."""
        baseline = self.evidence.baseline
        if answer_changing(self._references[0]) != answer_changing(baseline):
            self.examine(baseline, exactly=True)

    def passes_check(self, config: Config) -> bool:
        if self._check and key(config) not in self.evidence.checks:
            self._progress.stage("Running your check")
            try:
                self.evidence.checks[key(config)] = with_retry(partial(self._check, config))
            except TrialFailed as failure:
                self.record_failure(config, failure)
                return False
            self._changed()
        return not self.evidence.checks.get(key(config))

    def record_failure(self, config: Config, failure: TrialFailed) -> None:
        self.evidence.failures[key(config)] = failure.status, f"when run again, {failure}"
        self._changed()

    def _given_up(self, config: Config) -> bool:
        return bool(self.evidence.drift_unavailable) or key(config) in self.evidence.unmeasurable

    def _positions_wanted(self, config: Config) -> int:
        drift, limit = self.evidence.drifts.get(key(config)), self.evidence.limits.max_drift
        if drift is None or limit is None:
            return MIN_POSITIONS
        beyond, error = self.evidence.excess(drift)
        near = beyond - ERRORS_TO_REFUSE * error < limit < beyond + ERRORS_TO_ADMIT * error
        if not near or drift.exhausted or config == self.evidence.baseline:
            return 0
        return 2 * max(len(drift.divergences), MIN_POSITIONS)

    def _measure(self, config: Config, positions: int) -> None:
        evidence, baseline = self.evidence, self.evidence.baseline
        subject = describe(evidence.lossy(config)) or "the winner"
        self._progress.stage(f"Comparing answers at {positions} positions: {subject}")
        try:
            if not (meter := self._ready_meter()):
                return
            own = evidence.drifts.get(key(baseline))
            # A reference that is only placed otherwise is no better than the baseline.
            is_better = answer_changing(evidence.reference or {}) != answer_changing(baseline)
            subjects = [config]
            if is_better and (not own or len(own.divergences) < positions):
                subjects.insert(0, baseline)
            for each in subjects:
                evidence.drifts[key(each)] = with_retry(partial(meter.measure, each, positions))
        except TrialFailed as failure:
            evidence.unmeasurable[key(config)] = str(failure)

    def _ready_meter(self) -> Meter | None:
        """None where this server can't show drift at all. Raises for a failure that may pass."""
        if self._meter:
            return self._meter
        evidence = self.evidence
        # A resumed study keeps its reference while that still loads.
        references = sorted(self._references, key=lambda config: config != evidence.reference)
        for reference in references:
            try:
                self._meter = with_retry(partial(self._prepared_meter, reference))
            except TrialFailed as failure:
                last_failure = failure
                if failure.status in PASSING:
                    raise  # or a less precise reference would be kept for good
                continue
            if reference != evidence.reference:
                evidence.reference = reference
                evidence.drifts = {}
            return self._meter
        if last_failure.status is not Status.UNGUARDED:
            raise last_failure
        evidence.drift_unavailable = str(last_failure)
        self._progress.warn(no_drift_warning(evidence.drift_unavailable))
        return None

    def _prepared_meter(self, reference: Config) -> Meter:
        meter = self._meter_for(reference)
        meter.prepare(MIN_POSITIONS)
        return meter


def no_drift_warning(reason: str) -> str:
    return (
        f"Drift can't be measured: {reason}. Changes that may alter the answers can win only "
        "under --max-drift off."
    )
