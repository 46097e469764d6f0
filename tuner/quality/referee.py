"""Judges a challenger's answers: by the right ones where they are known, else by the baseline's."""

from collections.abc import Callable
from dataclasses import replace

from tuner.core.comparison import Comparison, Difference, Score
from tuner.core.values import Config
from tuner.knobs.config import changes
from tuner.quality.answers import LABEL_TOKENS, Answer, Answers
from tuner.quality.differences import compare, values_of
from tuner.quality.scorer import Scorer
from tuner.study.evidence import Finding, Scored
from tuner.study.study import Study

_SLOW = 3  # A baseline that takes this many times as long as the leader isn't waited for.


class Referee:
    def __init__(
        self, study: Study, answers: Answers, scorer: Scorer, record: Callable[[Finding], None]
    ) -> None:
        self._study, self._answers, self.scorer, self._record = study, answers, scorer, record
        self._requests = answers.requests
        self._own: Config | None = None
        self._scores: list[Scored] = []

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
        self.scorer.mark(self._requests[0], answer)

    def score_baseline(self) -> Score:
        return self._score(self._study.space.baseline, self.before())

    def why_fewer_right(self, config: Config) -> str:
        own, scorer, requests = self.score_baseline(), self.scorer, self._requests

        def is_behind(answers: list[Answer]) -> bool:
            so_far = scorer.score(requests, answers)
            return so_far.of - so_far.right > own.of - own.right

        answers = self._answers.of(config, is_behind)
        if not is_behind(answers):
            # A check that nothing passes is no reason to trust anything.
            is_idle = not self._score(config, answers).right and scorer.check
            return "none of its answers passes your check" if is_idle else ""
        lost = next(
            request
            for request, old, new in zip(requests, self.before(), answers, strict=False)
            if scorer.mark(request, new).right < scorer.mark(request, old).right
        )
        how = "pass your check" if scorer.check else "are right"
        return f"fewer {how} than your {own.right} of {own.of}, as in {lost.origin}"

    def why_other_values(self, config: Config) -> str:
        """Some GPUs round differently each time, so the baseline's own changes are allowed."""
        before = self.before()
        if not any(map(self._has_values, range(len(before)), before)):
            return ""
        start = self._answers.of(config, lambda answers: bool(self._changed(answers)))
        changed, own = self._changed(start), self._own_settings()
        if changed and self._changed(self._answers.of(own, _at_least(len(start)), again=True)):
            everything = _at_least(len(before))
            changed = self._changed(self._answers.of(config, everything))
            if len(changed) <= len(self._changed(self._answers.of(own, everything, again=True))):
                return ""
        return f"a value changes in the answer to {changed[0].source}" if changed else ""

    def before(self) -> list[Answer]:
        """The baseline's answers. Where the timed ones are all prose, it gives no others."""
        timed = len(self._study.record.profile.prompt_tokens)

        def is_prose(answers: list[Answer]) -> bool:
            is_plain = len(answers) == timed and not self.scorer
            return is_plain and not any(map(values_of, self._requests, answers))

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

    def _has_values(self, place: int, answer: Answer) -> bool:
        return self._is_unscored(place) and bool(values_of(self._requests[place], answer))

    def _is_unscored(self, place: int) -> bool:
        """Known answers of which the baseline has none right can't show a loss."""
        scorer = self.scorer
        is_scored = scorer.covers(self._requests[place])
        return not (is_scored and (scorer.check or self.score_baseline().right))

    def _changed(self, answers: list[Answer]) -> list[Difference]:
        found = compare(self._requests, self.before(), answers).changed_values
        return [each for each in found if self._is_unscored(each.request - 1)]

    def _score(self, config: Config, answers: list[Answer]) -> Score:
        if not (scored := next((each for each in self._scores if each.config == config), None)):
            self._scores.append(
                scored := Scored(config, self.scorer.score(self._requests, answers))
            )
            self._record(scored)
        return scored.score


def _at_least(count: int) -> Callable[[list[Answer]], bool]:
    return lambda answers: len(answers) >= count
