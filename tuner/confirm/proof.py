"""Proving one challenger: paired rounds against the baseline, and all that a winner must pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from tuner.confirm.rounds import Pair, Side, SideFailed
from tuner.confirm.simplify import worth_of_changes
from tuner.core.decision import Decision, Reason, Round, Verdict
from tuner.core.errors import TunerError
from tuner.core.outcome import Outcome, Status, Trial, TrialFailed, context_of
from tuner.core.requirement import violations
from tuner.core.values import Config
from tuner.search.search import Search
from tuner.storage.repository import Repository
from tuner.study.budget import MAX_STEPS, USUAL_ROUNDS
from tuner.study.comparison import MIN_ROUNDS, NOTABLE_GAIN, Judgement
from tuner.study.costs import Costs
from tuner.study.eligibility import rule_on_context
from tuner.study.evidence import Limits


@dataclass(frozen=True)
class _Stored:
    """It is a `Ledger` that also has the rounds of the other workers."""

    repository: Repository
    trial: Trial

    def rounds(self) -> list[Round]:
        self.repository.refresh()
        return self.repository.study.rounds_of(self.trial)

    def add(self, played: Round) -> None:
        self.repository.add(replace(played, attempt=self.repository.study.attempt))


@dataclass
class Proof:
    search: Search
    limits: Limits  # For an offer, these accept its price.
    doing: str = "Confirming"
    played: int = field(default=0, init=False)  # These rounds count against this run's budget.

    def of(self, trial: Trial, is_wanted: Callable[[], bool] = lambda: True) -> Decision | None:
        """None if the challenger is refused. Without a gain, the decision is `unconfirmed`."""
        search, guard = self.search, self.search.guard
        if not guard.examine(trial.config, self.limits):
            return None
        try:
            found = self._rounds(trial, is_wanted)
        except TrialFailed as failure:
            if isinstance(failure, SideFailed) and failure.is_baseline:
                raise TunerError(
                    f"Your own settings failed during confirmation: {failure}\n"
                    "The trials are kept. Run the same command again."
                ) from failure
            guard.record_failure(trial.config, failure)
            return None
        verdict, reason = self._verdict(found)
        if verdict.has_winner and not guard.clears(trial.config, self.limits):
            return None
        worth = worth_of_changes(search, trial.config, self.limits)
        return Decision(
            verdict, trial.number, found.speedup, reason, found.rounds, found.outliers, worth
        )

    def _rounds(self, trial: Trial, is_wanted: Callable[[], bool]) -> Judgement:
        search, study, before = self.search, self.search.study, self.played
        pair = Pair(
            Side(search.measure, study.space.baseline),
            Side(self._measure_whole_context, trial.config),
            trial.number,
            search.random,
            search.repository.machine_id,
            math.sqrt(2) * search.surrogates().noise,
            search.budget.patience_for_baseline,
        )

        def goes_on(found: Judgement) -> bool:
            count, seconds = len(found.rounds), Costs.of(study).round
            if not found.needs_more:
                self._require_limits_kept(found)
                if found.is_faster:
                    is_needed = not found.is_precise and count < MAX_STEPS
                else:
                    is_needed = found.is_promising or self.played == before
                is_promising = not found.is_faster and found.speedup.ratio >= NOTABLE_GAIN
                if not (
                    is_needed
                    and search.budget.allows(seconds, self.played, is_promising=is_promising)
                ):
                    return False
            if not is_wanted():
                return False
            total = max(count + 1, USUAL_ROUNDS)
            text = f"{self.doing} against your settings"
            search.progress.stage(text, count, total, (total - count) * seconds)
            self.played += 1
            return True

        return pair.compare(_Stored(search.repository, trial), study.objective, goes_on)

    def _verdict(self, found: Judgement) -> tuple[Verdict, Reason | None]:
        if found.is_busy:
            return Verdict.UNCONFIRMED, Reason.BUSY
        if found.is_faster:
            return Verdict.FASTER, None
        own = [each.before for each in found.rounds if each.before]
        if len(own) >= MIN_ROUNDS and violations(self.limits.requirements, own):
            return Verdict.WITHIN_LIMITS, None
        return Verdict.UNCONFIRMED, Reason.UNCLEAR

    def _require_limits_kept(self, found: Judgement) -> None:
        if missed := violations(self.limits.requirements, [each.after for each in found.rounds]):
            if found.is_busy:
                raise TrialFailed(Status.INTERRUPTED, f"{missed}, on a busy machine")
            raise TrialFailed(Status.OVER_LIMIT, missed)

    def _measure_whole_context(self, config: Config, **options: Any) -> Outcome:
        """Each load counts, because Ollama lowers a context that it chose if memory runs out."""
        outcome = self.search.measure(config, **options)
        least = self.search.study.least_context(self.limits)
        ruling = rule_on_context(context_of(config, outcome.effective), least)
        if outcome.sample and ruling.is_refusal:
            return replace(outcome, status=ruling.status, reason=ruling.reason, sample=None)
        return outcome
