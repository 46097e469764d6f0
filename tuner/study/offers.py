"""Gains that have a price. They are offered, and win only once the user accepts the price."""

from dataclasses import replace

from tuner.core.decision import Decision, Offer, Price, Verdict
from tuner.core.outcome import Trial
from tuner.study.eligibility import rule_on_config, rule_on_context
from tuner.study.evidence import Limits
from tuner.study.study import Study

WORTH_A_PRICE = 1.1  # An offer must be this many times as good as the winner.
OPTIONS = {Price.CONTEXT: "--min-context", Price.DRIFT: "--max-drift"}


def accepting_option(price: Price, limit: float) -> str:
    return f"{OPTIONS[price]} {limit:.10g}"


def standing_offers(study: Study, decision: Decision) -> dict[Price, Offer]:
    """The measured offers that beat the decision's winner, and that nothing else speaks against."""
    to_beat = decision.speedup.ratio if decision.verdict.has_winner else 1
    found = {}
    for price in Price:
        if not (offer := decision.offers.get(price)):
            continue
        limits = study.evidence.limits.accepting(price, offer.limit)
        config = study.trial(offer.decision.winner).config
        is_better = offer.decision.speedup.ratio >= WORTH_A_PRICE * to_beat
        is_wanted = is_better or decision.verdict is Verdict.UNMET
        if is_wanted and not rule_on_config(config, study.evidence, limits).is_refusal:
            found[price] = offer
    return found


def accepted_offer(study: Study, limits: Limits) -> Decision | None:
    """The decision that was measured for just these limits, if they accept an offer."""
    if not (decision := study.last_decision):
        return None
    for price, offer in standing_offers(study, decision).items():
        if limits == study.evidence.limits.accepting(price, offer.limit):
            # The other offers lack this one's gain, and accepting an offer starts no new trial.
            return replace(offer.decision, offers=dict.fromkeys(Price))
    return None


def lost_context(study: Study, trial: Trial) -> str:
    """A sentence on the context that a trial gives up without the user's consent, or nothing."""
    if not rule_on_context(trial.context, study.least_context()).is_refusal:
        return ""
    return (
        f"Its context holds {trial.context} tokens, where yours holds {study.trials[0].context}, "
        "and Ollama cuts a longer prompt without an error."
    )
