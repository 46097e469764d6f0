"""What a result says about drafting and thinking."""

from collections.abc import Iterator

from tuner.knobs import config as configs
from tuner.study.result import Result
from tuner.study.study import Study

NOTABLE_SHARE = 0.1


def drafting_sentences(study: Study, result: Result) -> Iterator[str]:
    winner = study.trial(result.winner.trial).config
    is_new = configs.drafting(configs.changes(winner, study.space.baseline))
    if (share := result.winner.drafts_accepted) is not None:
        name = study.record.draft_names.get(str(winner.get("draft_model")))
        yield f"{share:.0%} of the tokens that {name or 'it'} drafted were accepted."
    if is_new:
        yield "Drafting can change an answer where drift can't see it."
    tried = [row for row in result.trials if row.drafts_accepted is not None]
    if tried and result.winner.drafts_accepted is None:
        best = max(row.drafts_accepted or 0 for row in tried)
        yield f"Drafting showed no gain, with at most {best:.0%} of the drafted tokens accepted."


def thinking_sentences(study: Study, result: Result) -> Iterator[str]:
    record, winner = study.record, result.winner
    profile = record.profile
    if winner.config.get("think") is False:
        yield (
            f"Without thinking an answer has {record.profile_for(False).answer_tokens} tokens "
            f"instead of {profile.answer_tokens}, going by one answer to each request. Only your "
            "check has judged what that costs."
        )
        return
    share = winner.answer_seconds * profile.thinking_tokens / profile.answer_tokens / winner.seconds
    if share < NOTABLE_SHARE:
        return
    # A given length spares the wait for whole answers.
    about = "At least" if record.identity.answer_tokens else "About"
    yield f"{about} {share:.0%} of the wait is thinking."
    if not record.without_thinking:
        yield "To try without, put `think: auto` in a --space, and give a --check."
