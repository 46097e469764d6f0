"""What earlier releases stored wrongly, put right as it is read."""

from dataclasses import replace

from tuner.core.outcome import Status, Trial
from tuner.study.evidence import DRIFT_FORMULA, Evidence

_KILLED = "signal: killed"
_NO_ANSWER = "it gave no answer to check"
_FEW_ALIKE = 0.4


def upgraded_trial(trial: Trial) -> Trial:
    outcome = trial.outcome
    if outcome.status is Status.OUT_OF_MEMORY and _KILLED in outcome.reason:
        return replace(trial, outcome=replace(outcome, status=Status.INTERRUPTED))
    return trial


def upgraded_evidence(evidence: Evidence, embeds: bool) -> Evidence:
    if evidence.drift_formula < DRIFT_FORMULA and not embeds:
        # The first formula hid nonsense, but its count of equal top tokens still shows it.
        unlike = [n for n, drift in evidence.drifts.items() if drift.same_top_token < _FEW_ALIKE]
        reason = "it writes nonsense: it hardly ever predicts the same token"
        evidence = replace(evidence, sanity=dict.fromkeys(unlike, reason))
    unchecked = {name: why for name, why in evidence.checks.items() if why.startswith(_NO_ANSWER)}
    checks = {name: why for name, why in evidence.checks.items() if name not in unchecked}
    failures = {name: (Status.INTERRUPTED, why) for name, why in unchecked.items()}
    return replace(evidence, checks=checks, failures=evidence.failures | failures)
