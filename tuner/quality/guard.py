"""Gathers the evidence on which a configuration may win: its drift, and the winner's tests."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from tuner.core.outcome import TRANSIENT, Drift, Status, TrialFailed
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs.config import answer_changing, describe, key
from tuner.measure.retries import with_retry
from tuner.study.eligibility import rule_on_config
from tuner.study.evidence import (
    Drifted,
    Evidence,
    Failure,
    Finding,
    Limits,
    Reference,
    Test,
    Tested,
)

MIN_POSITIONS = 32
# A few positions carry most of the divergence, so a mean errs low more often than high.
ERRORS_TO_ADMIT, ERRORS_TO_REFUSE = 3, 2
# The usual quantizations drift less than this. Weights that are further from the user's own may be
# the damaged ones, and as a reference they would excuse themselves and any other damage.
PLAUSIBLE_DRIFT = 0.1


class Meter(Protocol):
    def prepare(self, positions: int) -> None: ...

    def measure(self, config: Config, positions: int) -> Drift: ...


Judge = Callable[[Config], str]  # It gives the reason for a failure, or nothing.


class Guard:
    def __init__(
        self,
        evidence: Evidence,
        record: Callable[[Finding], None],
        references: Sequence[Config],
        meter_for: Callable[[Config], Meter],
        progress: Progress,
        judges: Mapping[Test, Judge] | None = None,
    ) -> None:
        """`references` come most precise first. `record` must add a finding to the evidence."""
        self.evidence, self._record, self._progress = evidence, record, progress
        self._references, self._meter_for, self._judges = references, meter_for, judges or {}
        self._reference: Config | None = None
        self._meter: Meter | None = None

    def examine(
        self, config: Config, limits: Limits | None = None, *, exactly: bool = False
    ) -> bool:
        """Whether it may win. Unless `exactly`, one with the same lossy changes speaks for it."""
        evidence = self.evidence
        limit = (limits or evidence.limits).max_drift
        if limit is not None and (exactly or evidence.lossy(config)):
            subject = config if exactly else evidence.proxy(config) or config
            while not self._given_up(subject) and (count := self._positions_wanted(subject, limit)):
                self._measure(subject, count)
        return rule_on_config(config, evidence, limits).may_win

    def clears(self, config: Config, limits: Limits | None = None) -> bool:
        """Whether it passes all that a winner must, each on a load of its own settings."""
        harmful = self.evidence.harmful(config)
        same_values = (limits or self.evidence.limits).same_values
        return (
            self.examine(config, limits, exactly=True)
            and self._passes(Test.SANITY, config)
            and self._passes(Test.CHECK, config)
            and self._passes(Test.EXPECTED, config)
            and (not same_values or self._passes(Test.VALUES, config))
            and (not harmful or self._passes(Test.OTHER_MODELS, config, harmful))
        )

    def examine_baseline(self) -> None:
        """Only a more precise reference can show what the user's own settings cost."""
        baseline = self.evidence.baseline
        if answer_changing(self._references[0]) != answer_changing(baseline):
            self.examine(baseline, exactly=True)

    def record_failure(self, config: Config, failure: TrialFailed) -> None:
        self._record(Failure(config, failure.status, f"when run again, {failure}"))

    def _passes(self, test: Test, config: Config, part: Config | None = None) -> bool:
        """The outcome is known by `part` of the configuration, where only that decides it."""
        judge, subject = self._judges.get(test), part or config
        if judge and self.evidence.objection(test, subject) is None:
            try:
                self._record(Tested(test, subject, with_retry(partial(judge, config))))
            except TrialFailed as failure:
                self.record_failure(config, failure)
                return False
        return not self.evidence.objection(test, subject)

    def _given_up(self, config: Config) -> bool:
        evidence = self.evidence
        return bool(evidence.drift_unavailable or evidence.objection(Test.MEASURABLE, config))

    def _positions_wanted(self, config: Config, limit: float) -> int:
        if not (drift := self.evidence.drifts.get(key(config))):
            return MIN_POSITIONS
        beyond, error = self.evidence.excess(drift)
        near = beyond - ERRORS_TO_REFUSE * error < limit < beyond + ERRORS_TO_ADMIT * error
        if not near or drift.exhausted or drift.is_nonsense or config == self.evidence.baseline:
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
                drift = with_retry(partial(meter.measure, each, positions))
                self._record(Drifted(each, self._reference, drift))
        except TrialFailed as failure:
            self._record(Tested(Test.MEASURABLE, config, str(failure) or failure.status))

    def _ready_meter(self) -> Meter | None:
        """None where this server can't show drift at all. Raises for a failure that may pass."""
        evidence = self.evidence
        if self._meter and self._reference == evidence.reference:
            return self._meter
        # A resumed study keeps its reference while that still loads.
        references = sorted(self._references, key=lambda config: config != evidence.reference)
        for reference in references:
            try:
                self._meter = with_retry(partial(self._prepared_meter, reference))
            except TrialFailed as failure:
                last_failure = failure
                if failure.status in TRANSIENT:
                    raise  # or a less precise reference would be kept for good
                continue
            self._reference = reference
            if reference != evidence.reference:
                self._record(Reference(reference))
            return self._meter
        if last_failure.status is not Status.UNGUARDED:
            raise last_failure
        self._record(Reference(None, str(last_failure)))
        self._progress.warn(no_drift_warning(evidence.drift_unavailable))
        return None

    def _prepared_meter(self, reference: Config) -> Meter:
        meter = self._meter_for(reference)
        meter.prepare(MIN_POSITIONS)
        baseline = self.evidence.baseline
        own = baseline | answer_changing(reference) | {"quantization": baseline["quantization"]}
        is_other = reference["quantization"] != own["quantization"]
        if is_other and not meter.measure(own, MIN_POSITIONS).mean_kl < PLAUSIBLE_DRIFT:
            raise TrialFailed(Status.DRIFTED, "those weights are too far from your own")
        return meter


def no_drift_warning(reason: str) -> str:
    return (
        f"Drift can't be measured: {reason}. Changes that may alter the answers can win only "
        "under --max-drift off."
    )
