"""What a study's evidence supports now. Confirmation's decision stands only as long as it does."""

from collections.abc import Iterator
from dataclasses import replace

from tuner.core.decision import Decision, Speedup, Verdict
from tuner.core.outcome import PASSING, Status
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.study.eligibility import rule_on_config
from tuner.study.offers import lost_context
from tuner.study.study import Study

MIN_FAIR_TRIALS = 10  # with the baseline, unless the space has fewer
MAX_FAULTS_TOLD = 3
_CLEARLY_AHEAD = 1.06
# A finalist has answered in time before, so being late now is the moment's doing.
_PASSING_IN_A_FINALIST = (*PASSING, Status.TIMED_OUT)


def decision_of(study: Study) -> Decision:
    decision = _standing_decision(study)
    found = faults(study)
    if not decision:
        return _best_so_far(study, found)
    if found:
        decision = replace(decision, note=f"{decision.note} {_told(found)}".lstrip())
    if decision.verdict is not Verdict.NO_GAIN:
        return decision
    if obstacle := _told(found) or _why_too_short(study):
        return replace(decision, verdict=Verdict.UNCONFIRMED, speedup=Speedup(1), note=obstacle)
    return decision


def needs_confirmation(study: Study) -> bool:
    """Whether a run has something to decide, and may not just repeat the last result."""
    decision = _standing_decision(study)
    if not decision or decision.searched != study.searched:
        return True
    if lost_context(study, study.trial(decision.winner)):
        return True  # An earlier release let it win, and now it can only be an offer.
    if decision.verdict is Verdict.NO_GAIN and not decision.rounds:
        # Only paired rounds can dismiss for good a trial that looks clearly better.
        return study.cost(study.trials[0]) > _CLEARLY_AHEAD * study.cost(study.admitted()[0])
    return decision.verdict is Verdict.UNCONFIRMED


def faults(study: Study) -> list[str]:
    """What kept configurations from a fair trial, through no fault of their own."""
    found = []
    for config, reason in _faults(study):
        changes = configs.describe(configs.changes(config, study.space.baseline))
        found.append(f"{changes}: {reason.rstrip('.')}")
    return list(dict.fromkeys(found))


def _faults(study: Study) -> Iterator[tuple[Config, str]]:
    evidence = study.evidence
    for trial in study.unsettled():
        yield trial.config, trial.outcome.reason
    for name, (status, reason) in evidence.failures.items():
        if status in _PASSING_IN_A_FINALIST:
            yield configs.from_key(name), reason
    best = study.cost(study.admitted()[0])
    for trial in study.trials:
        ruling = study.ruling(trial)
        unexamined = ruling.status is Status.UNGUARDED and not evidence.drift_unavailable
        if unexamined and not ruling.pending and study.cost(trial) <= best:
            yield trial.config, ruling.reason


def _standing_decision(study: Study) -> Decision | None:
    if not (decision := study.last_decision):
        return None
    if rule_on_config(study.trial(decision.winner).config, study.evidence).is_refusal:
        return None
    # A proven gain stays proven, but "no gain" doesn't speak for what has come since.
    if decision.verdict is Verdict.NO_GAIN and decision.searched != study.searched:
        return None
    return decision


def _best_so_far(study: Study, found: list[str]) -> Decision:
    best = study.admitted()[0]
    ratio = study.cost(study.trials[0]) / study.cost(best)
    if best is study.trials[0]:
        note = "The search was stopped. Run the same command again to go on."
    else:
        note = "This is the best single trial so far. Run the same command again to confirm it."
    return Decision(Verdict.UNCONFIRMED, best.number, Speedup(ratio), _told(found) or note)


def _told(found: list[str]) -> str:
    if not found:
        return ""
    listed = "; ".join(found[:MAX_FAULTS_TOLD])
    if more := len(found[MAX_FAULTS_TOLD:]):
        listed += f"; and {more} more"
    return (
        f"Some settings had no fair trial ({listed}). When the cause is gone, run the same "
        "command again, which retries them."
    )


def _why_too_short(study: Study) -> str:
    if study.unexamined_leaders():
        return "A faster trial's answers are not compared yet. Run the same command again."
    possible = study.space.count_changes(MIN_FAIR_TRIALS - 1)
    if not possible:
        return (
            "The search space has nothing to try on this model and server. Name other settings "
            "with --space, or let `tune diagnose` look for a cause."
        )
    tried = len(study.trials) - 1
    if tried >= possible or study.exhausted_within:
        return ""
    return (
        f"The search tried {tried} other setting{'' if tried == 1 else 's'}, which is too few to "
        f"rule out a gain. Run it again with --trials {possible + 1} or more, and time for them."
    )
