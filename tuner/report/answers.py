"""What is said about the answers: the user's own, and the winner's against them."""

from collections.abc import Iterator

from tuner.core.comparison import Comparison, Difference
from tuner.knobs import config as configs
from tuner.study.evidence import DEFAULT_MAX_DRIFT
from tuner.study.result import Result
from tuner.study.study import Study

MAX_LISTED = 4
ANSWER_FAULTS = ("lossy-cache",)


def own_damage(study: Study, result: Result) -> str:
    """Where the user's own settings change the answers more than any winner may."""
    drift, reference = result.baseline.drift, study.evidence.reference
    sentences = [f.evidence for f in study.record.diagnosed if f.cause in ANSWER_FAULTS]
    if drift and drift > DEFAULT_MAX_DRIFT and reference:
        baseline = study.space.baseline
        better = configs.answer_changing(configs.changes(reference, baseline))
        own = configs.describe({name: baseline.get(name) for name in better})
        sentences.append(f"With {own}, they drift by {drift:.3g} from {configs.describe(better)}.")
    return " ".join(["Your own settings change the answers.", *sentences]) if sentences else ""


def summary(study: Study, result: Result) -> str:
    if not (comparison := result.answers):
        is_due = result.verdict.has_winner and not study.record.profile.embeds
        return "The answers were not compared word for word." if is_due else ""
    count = comparison.requests
    same = count - len(comparison.differences)
    if count == 1:
        subject = f"the answer is {'the same' if same else 'not the same'}"
    else:
        subject = f"{same} of {count} answers are the same"
    limit = comparison.token_limit
    sentence = f"At temperature 0, {subject} as before"
    sentence += f", going by the first {limit} tokens." if limit else "."
    if comparison.cures:
        sentence += (
            f" To spare the wait, yours were taken with {configs.describe(comparison.cures)}."
        )
    return sentence


def difference_lines(comparison: Comparison | None) -> Iterator[str]:
    differences = comparison.differences if comparison else []
    yield from map(_line, differences[:MAX_LISTED])
    if more := len(differences[MAX_LISTED:]):
        yield f"And {more} more."


def _line(difference: Difference) -> str:
    line = f"Answer {difference.request} differs from character {difference.same_characters + 1}"
    if (count := difference.changed_fields) == 0:
        line += ", but in no field"
    elif count:
        line += f", in {count} field{'s' * (count > 1)}"
    if names := difference.fields:
        listed = ", ".join(map(repr, names[:MAX_LISTED]))
        line += f" ({listed}{', …' * (len(names) > MAX_LISTED)})"
    if difference.before or difference.after:
        return f"{line}: {difference.before!r} became {difference.after!r}."
    return f"{line}."
