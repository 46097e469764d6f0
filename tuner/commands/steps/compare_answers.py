"""After the verdict: the baseline's and the winner's answers to the user's requests."""

from dataclasses import replace
from functools import partial

from tuner.commands.options import Options
from tuner.core.decision import Decision
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs.config import changes
from tuner.measure.retries import with_retry
from tuner.quality.answers import Answer, Answers
from tuner.quality.differences import compare
from tuner.quality.guard import Guard
from tuner.report.answers import difference_lines
from tuner.storage.repository import Repository
from tuner.study.records import Texts
from tuner.study.study import Study
from tuner.study.verdict import decision_of

_LARGE_GAIN = 3


def compare_answers(
    repository: Repository, answers: Answers, guard: Guard, options: Options, progress: Progress
) -> None:
    """The text is shown now, and stored only under --keep-text. A winner that fails is out."""
    study = repository.study
    decision = decision_of(study)
    texts = study.texts or Texts(answers.server.workload.given)
    lacks_text = options.keep_text and not {0, decision.winner} <= texts.answers.keys()
    is_comparable = _is_comparable(study, decision)
    if not lacks_text and (decision.answers or not is_comparable):
        return
    progress.stage("Asking for the answers before and after")
    baseline = study.space.baseline
    # The cures change no answer beyond its rounding, so a slow baseline isn't waited for again.
    is_slow = decision.speedup.ratio >= _LARGE_GAIN or not decision.speedup.high
    own = study.space.cured(baseline) if is_slow and is_comparable else baseline

    def answers_of(config: Config) -> list[Answer]:
        return with_retry(partial(answers.of, config))

    winner = study.trial(decision.winner).config
    before: list[Answer] = []
    try:
        before = answers_of(own)
        after = answers_of(winner)
    except TrialFailed as failure:
        if before and is_comparable:
            guard.record_failure(winner, failure)
            return
        progress.warn(f"Your own settings gave no answers to compare: {failure}")
        before = after = []
    if options.keep_text:
        both = {0: before, decision.winner: after} if before else {}
        kept = {number: [answer.text for answer in given] for number, given in both.items()}
        repository.add(replace(texts, answers=texts.answers | kept))
    if not (before and is_comparable and study.last_decision):
        return
    comparison = replace(compare(before, after), cures=changes(own, baseline))
    if not options.keep_text:
        for line in difference_lines(comparison):
            progress.note(line)
        comparison = comparison.without_text()
    repository.add(replace(study.last_decision, answers=comparison))


def _is_comparable(study: Study, decision: Decision) -> bool:
    """Vectors have their cosine."""
    return decision.verdict.has_winner and not study.record.profile.embeds
