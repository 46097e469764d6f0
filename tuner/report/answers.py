"""What is said about the answers: the user's own, and the winner's against them."""

import re
from collections.abc import Iterator, Sequence

from tuner.core.comparison import Comparison, Difference
from tuner.knobs import config as configs
from tuner.study.evidence import DEFAULT_MAX_DRIFT
from tuner.study.result import Result
from tuner.study.study import Study
from tuner.workload.known_answers import ENOUGH_REQUESTS, MAX_JUDGED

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
    sentences = [_right(study, result), _same(study, result)]
    counts = [result.baseline.judged, result.answers and result.answers.requests]
    count, all_given = next(filter(None, counts), 0), result.workload.requests
    if count == MAX_JUDGED < all_given:
        sentences.append(f"No more than {MAX_JUDGED} of your {all_given} requests are judged.")
    elif count and (result.baseline.judged or all_given < ENOUGH_REQUESTS):
        sentences.append(too_few(count))
    return " ".join(filter(None, sentences))


def too_few(requests: int) -> str:
    if requests >= ENOUGH_REQUESTS:
        return ""
    return (
        f"That rests on {requests} request{'s' * (requests != 1)}, and others may fare worse: "
        f"give {ENOUGH_REQUESTS} or more."
    )


def listed(sources: Sequence[str]) -> str:
    """Requests by their files and lines."""
    shown, last_file = [], ""
    for source in sorted(sources, key=in_file_order)[:MAX_LISTED]:
        file, line, place = source.rpartition(", line ")
        shown.append(f"line {place}" if line and file == last_file else source)
        last_file = file
    more = len(sources[MAX_LISTED:])
    return "; ".join(shown + [f"and {more} more"] * bool(more))


def in_file_order(source: str) -> list[str]:
    return [part.zfill(9) for part in re.split(r"(\d+)", source)]


def _right(study: Study, result: Result) -> str:
    before, after, is_checked = result.baseline, result.winner, study.evidence.limits.check
    if before.right is None:
        return ""
    counts = f"{before.right} of {before.of}"
    if result.changes and after.right is not None:
        counts += f" before, and {after.right} after"
    what = "Passing your check" if is_checked else "Right"
    what += " fields" if before.of != before.judged else "" if is_checked else " answers"
    sentence = f"{what}: {counts}, over {before.judged} request{'s' * (before.judged != 1)}."
    if before.right:
        return sentence
    if is_checked:
        return f"{sentence} Your own settings fail it, so see whether the check is right."
    return f"{sentence} That can't show a loss, so your own answers were the reference."


def _same(study: Study, result: Result) -> str:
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
    differences = sorted(differences, key=lambda d: (not d.changes_value, in_file_order(d.source)))
    yield from map(_line, differences[:MAX_LISTED])
    if more := len(differences[MAX_LISTED:]):
        yield f"And {more} more."


def _line(difference: Difference) -> str:
    which = f"The answer to {source}" if (source := difference.source) else "An answer"
    line = f"{which} differs from character {difference.same_characters + 1}"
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
