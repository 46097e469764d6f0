"""Passing faults that the first release stored as a configuration's own. Only words tell them."""

from dataclasses import replace

from tuner.core.outcome import Status, Trial
from tuner.study.evidence import Evidence

_KILLED = "signal: killed"
_NO_ANSWER = "it gave no answer to check"


def upgraded_trial(trial: Trial) -> Trial:
    outcome = trial.outcome
    if outcome.status is Status.OUT_OF_MEMORY and _KILLED in outcome.reason:
        return replace(trial, outcome=replace(outcome, status=Status.INTERRUPTED))
    return trial


def upgraded_evidence(evidence: Evidence) -> Evidence:
    unchecked = {name: why for name, why in evidence.checks.items() if why.startswith(_NO_ANSWER)}
    checks = {name: why for name, why in evidence.checks.items() if name not in unchecked}
    failures = {name: (Status.INTERRUPTED, why) for name, why in unchecked.items()}
    return replace(evidence, checks=checks, failures=evidence.failures | failures)
