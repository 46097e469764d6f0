"""After the verdict: the baseline's and the winner's answers to the user's requests."""

from dataclasses import replace
from functools import partial

from tuner.core.comparison import Comparison
from tuner.core.decision import Price
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.knobs.config import key
from tuner.measure.retries import with_retry
from tuner.quality.guard import Guard
from tuner.quality.referee import Referee
from tuner.report.answers import difference_lines
from tuner.storage.repository import Repository
from tuner.study.records import Texts
from tuner.study.verdict import decision_of
from tuner.workload.workload import Workload


class AnswerComparison:
    """The text is shown as it is found, and stored only with a `kept` workload."""

    def __init__(
        self, repository: Repository, referee: Referee, kept: Workload | None, progress: Progress
    ) -> None:
        self._repository, self._study = repository, repository.study
        self._referee, self._kept, self._progress = referee, kept, progress

    def of_winner(self, guard: Guard) -> None:
        """A winner that fails now is out."""
        study, referee = self._study, self._referee
        decision = decision_of(study)
        winner = study.trial(decision.winner).config
        # Vectors have their cosine.
        is_due = decision.verdict.has_winner and not study.record.profile.embeds
        is_due = is_due and not decision.answers
        stored = study.texts.answers.keys() if study.texts else set()
        lacks_text = bool(self._kept) and not {0, decision.winner} <= stored
        lacks_score = referee.scorer and key(study.space.baseline) not in study.evidence.scores
        if not (is_due or lacks_text or lacks_score):
            return
        try:
            answers = {0: with_retry(referee.before)}
        except TrialFailed as failure:
            self._progress.warn(f"Your own settings gave no answers to compare: {failure}")
            return
        if referee.scorer:
            referee.score_baseline()
        try:
            if decision.winner and (is_due or lacks_text):
                answers[decision.winner] = with_retry(partial(referee.after, winner))
        except TrialFailed as failure:
            guard.record_failure(winner, failure)
            return
        if self._kept:
            texts = {number: [each.text for each in given] for number, given in answers.items()}
            earlier = study.texts.answers if study.texts else {}
            self._repository.add(Texts(self._kept.given, earlier | texts))
        if is_due and study.last_decision:
            found = self._told(referee.comparison(winner), bool(self._kept))
            self._repository.add(replace(study.last_decision, answers=found))

    def of_offer(self) -> None:
        """The test stops at the first value that changes, but a price is told in full."""
        decision = self._study.last_decision
        offer = decision and decision.offers.get(Price.ANSWERS)
        if not (decision and offer) or offer.decision.answers:
            return
        config = self._study.trial(offer.decision.winner).config
        try:
            found = with_retry(partial(self._referee.comparison, config))
        except TrialFailed as failure:
            self._progress.warn(f"The offer's answers can't be compared: {failure}")
            return
        found = self._told(replace(found, differences=found.changed_values), keeps_text=False)
        offer = replace(offer, decision=replace(offer.decision, answers=found))
        self._repository.add(replace(decision, offers=decision.offers | {Price.ANSWERS: offer}))

    def _told(self, found: Comparison, keeps_text: bool) -> Comparison:
        for line in () if keeps_text else difference_lines(found):
            self._progress.note(line)
        return found if keeps_text else found.without_text()
