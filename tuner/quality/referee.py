"""Judges a challenger's answers: by the right ones where they are known, else by the baseline's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tuner.core.comparison import Comparison, JudgedBy, Kept, Mark, Score, is_worse
from tuner.core.values import Config
from tuner.knobs.config import changes
from tuner.quality.agreement import agreement, kept_of, values_of
from tuner.quality.answers import LABEL_TOKENS, Answer, Answers
from tuner.quality.differences import compare
from tuner.quality.scorer import Scorer
from tuner.study.evidence import Finding, Scored
from tuner.study.study import Study
from tuner.workload.request import Request
from tuner.workload.run import weights_of

_SLOW = 3  # A baseline that takes this many times as long as the leader isn't waited for.


class Referee:
    def __init__(
        self, study: Study, answers: Answers, scorer: Scorer, record: Callable[[Finding], None]
    ) -> None:
        self._study, self._answers, self.scorer, self._record = study, answers, scorer, record
        self._requests = answers.requests
        self._own: Config | None = None
        self._scored: list[Config] = []
        weights = weights_of(answers.server.workload.given)
        self._weights = [weights[request.sha256] for request in self._requests]

    @property
    def most_calls(self) -> int:
        """The calls that judging a winner is expected to take, beyond the timed requests."""
        profile = self._study.record.profile
        has_values = profile.answer_tokens <= LABEL_TOKENS and not profile.embeds
        has_values |= any(request.asks_for_structure for request in self._requests)
        untimed = len(self._requests) - len(profile.prompt_tokens)
        return 2 * untimed if has_values or self.scorer else 0

    def try_check(self) -> None:
        """A command that can't run is found now, and not after the search."""
        space = self._study.space
        (answer, *_) = self._answers.of(space.cured(space.baseline), lambda _: True)
        self.scorer.mark(JudgedBy.CHECK, self._requests[0], answer)

    def score_baseline(self) -> None:
        self._record_score(self._study.space.baseline, self.before())

    def why_fewer_right(self, judge: JudgedBy, config: Config) -> str:
        self.score_baseline()
        own = self._marks(judge, self.before())

        def is_behind(answers: list[Answer]) -> bool:
            return sum(m.wrong for m in self._marks(judge, answers)) > sum(m.wrong for m in own)

        answers = self._answers.of(config, is_behind)
        marks = self._marks(judge, answers)
        if not is_behind(answers) and not is_worse(own, marks, self._weights):
            self._record_score(config, answers)
            # A check that nothing passes is no reason to trust anything.
            is_idle = judge is JudgedBy.CHECK and not any(mark.right for mark in marks)
            return "none of its answers passes your check" if is_idle else ""
        rows = zip(self._requests, own, marks, strict=False)
        lost = next(request for request, old, new in rows if new.wrong > old.wrong)
        how = "pass your check" if judge is JudgedBy.CHECK else "are right"
        if not is_behind(answers):
            return f"fewer {how} of the requests that are sent most, as in {lost.origin}"
        score = _score(own)
        return f"fewer {how} than your {score.right} of {score.of}, as in {lost.origin}"

    def why_other_values(self, config: Config) -> str:
        """Some GPUs round differently each time, so the baseline's own changes are allowed."""
        before, kept = self.before(), self._kept()
        tools = (
            each.form and request.tools for each, request in zip(kept, self._requests, strict=False)
        )
        if not any(each.values for each in kept) and not any(tools):
            return ""

        def changed(answers: list[Answer]) -> list[Request]:
            return [
                request
                for request, values, old, new in zip(
                    self._requests, kept, before, answers, strict=False
                )
                if agreement(request, values, new).wrong and not self._is_better(request, old, new)
            ]

        ask, own = self._answers.of, self._own_settings()
        start = ask(config, lambda answers: len(answers) >= len(before) or bool(changed(answers)))
        if (found := changed(start)) and changed(ask(own, _at_least(len(start)), again=True)):
            found = changed(self.after(config))
            if len(found) <= len(changed(ask(own, _at_least(len(before)), again=True))):
                return ""
        return f"a value changes in the answer to {found[0].origin}" if found else ""

    def before(self) -> list[Answer]:
        """The baseline's answers. Where the timed ones are all prose, it gives no others."""
        timed = len(self._study.record.profile.prompt_tokens)

        def is_prose(answers: list[Answer]) -> bool:
            is_plain = len(answers) >= timed and not self.scorer
            return is_plain and not any(map(values_of, answers))

        return self._answers.of(self._own_settings(), is_prose)

    def after(self, config: Config) -> list[Answer]:
        return self._answers.of(config, _at_least(len(self.before())))

    def comparison(self, config: Config) -> Comparison:
        found = compare(self._requests, self.before(), self.after(config))
        return replace(found, cures=changes(self._own_settings(), self._study.space.baseline))

    def _own_settings(self) -> Config:
        """The cures change no answer beyond its rounding, so they spare a slow baseline's wait."""
        study = self._study
        if self._own is None:
            first, baseline = study.trials[0], study.space.baseline
            is_slow = study.typical_cost(first) >= _SLOW * study.typical_cost(study.admitted()[0])
            is_cut_off = first.outcome.sample and first.outcome.sample.cut_off
            self._own = study.space.cured(baseline) if is_slow or is_cut_off else baseline
        return self._own

    def _kept(self) -> list[Kept]:
        """Known answers of which the baseline has none right can't show a loss."""
        before = self.before()
        is_blind = self.scorer.judges == [JudgedBy.EXPECTED] and not any(
            mark.right for mark in self._marks(JudgedBy.EXPECTED, before)
        )
        return list(map(kept_of if is_blind else self.scorer.kept, self._requests, before))

    def _is_better(self, request: Request, old: Answer, new: Answer) -> bool:
        before, after = (self.scorer.mark(JudgedBy.EXPECTED, request, a) for a in (old, new))
        return after.right > before.right

    def _marks(self, judge: JudgedBy, answers: list[Answer]) -> list[Mark]:
        return list(map(partial(self.scorer.mark, judge), self._requests, answers))

    def _record_score(self, config: Config, answers: list[Answer]) -> None:
        if config not in self._scored:
            self._scored.append(config)
            self._record(Scored(config, _score(self._marks(self.scorer.judges[0], answers))))


def _score(marks: list[Mark]) -> Score:
    right, of = sum(mark.right for mark in marks), sum(mark.of for mark in marks)
    return Score(right, of, sum(bool(mark.of) for mark in marks))


def _at_least(count: int) -> Callable[[list[Answer]], bool]:
    return lambda answers: len(answers) >= count
