"""After the verdict: timing what would be better still, at a price."""

from collections.abc import Callable
from dataclasses import replace

from tuner.commands.steps.search_and_confirm import Tuning
from tuner.confirm.confirmation import Terms
from tuner.core.decision import Offer, Price, Verdict
from tuner.core.outcome import TrialFailed
from tuner.core.values import Config
from tuner.measure.retries import with_retry
from tuner.search import offers

MAX_EXTRA_TRIALS = 3  # These look for a larger context that is as fast.
# The tokens of the longest call with its whole answer, or None if a context has no room for it.
LongestCall = Callable[[Config], int | None]


class _Unconfirmed(Exception):
    """The rounds showed neither a gain nor its lack, so the next run times the offer again."""


def make_offers(tuning: Tuning, longest_call: LongestCall, seed: int = 0) -> None:
    study = tuning.study
    for price in Price:
        decision = study.last_decision
        if not decision or price in decision.offers:
            continue
        winner = study.trial(decision.winner if decision.verdict.has_winner else 0).config
        try:
            if price is Price.CONTEXT:
                to_beat = None if decision.verdict is Verdict.UNMET else winner
                offer = _less_context(tuning, to_beat, longest_call, seed)
            else:
                offer = _more_drift(tuning, winner, seed)
        except _Unconfirmed:
            continue
        tuning.repository.save_decision(replace(decision, offers=decision.offers | {price: offer}))


def _less_context(
    tuning: Tuning, winner: Config | None, longest_call: LongestCall, seed: int
) -> Offer | None:
    study, search, least = tuning.study, tuning.search, 0
    most_trials = len(study.trials) + MAX_EXTRA_TRIALS
    while found := offers.with_less_context(
        study, search.priors, winner, least, or_untried=len(study.trials) < most_trials
    ):
        config, context = found
        if all(trial.config != config for trial in study.trials):
            search.try_once(config)
            continue
        search.progress.stage(f"Checking that whole answers fit in {context} tokens")
        try:
            tokens = with_retry(lambda: longest_call(config))  # noqa: B023 - it is called at once
        except TrialFailed as failure:
            search.guard.record_failure(config, failure)
            continue
        if tokens:
            offer = _timed(tuning, config, Price.CONTEXT, context, {"num_ctx": context}, seed)
            return offer and replace(offer, longest_call=tokens)
        least = context + 1
    return None


def _more_drift(tuning: Tuning, winner: Config, seed: int) -> Offer | None:
    study = tuning.study
    if not (found := offers.with_more_drift(study, tuning.search.priors, winner)):
        return None
    config, limit = found
    return _timed(tuning, config, Price.DRIFT, limit, study.evidence.lossy(config), seed)


def _timed(
    tuning: Tuning, config: Config, price: Price, limit: float, priced: Config, seed: int
) -> Offer | None:
    terms = Terms(tuning.study.evidence.limits.accepting(price, limit), priced)
    decision = tuning.confirm([config], seed, terms)
    if decision.verdict is Verdict.UNCONFIRMED:
        raise _Unconfirmed
    return Offer(limit, decision) if decision.verdict.has_winner else None
