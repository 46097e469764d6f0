"""Where two configurations' answers differ."""

from collections.abc import Sequence
from itertools import zip_longest

from tuner.core.comparison import Comparison, Difference
from tuner.quality.agreement import WHOLE, agreement, kept_of, values_of
from tuner.quality.answers import Answer
from tuner.workload.request import Request

QUOTED_BEFORE, QUOTED_AFTER = 15, 30  # characters around the first difference


def compare(
    requests: Sequence[Request], before: Sequence[Answer], after: Sequence[Answer]
) -> Comparison:
    """It goes as far as both have answered."""
    rows = list(zip(requests, before, after, strict=False))
    found = [each for number, row in enumerate(rows, 1) if (each := _difference(number, *row))]
    limits = [answer.cut_at for _, *answers in rows for answer in answers if answer.cut_at]
    return Comparison(len(rows), found, min(limits, default=None))


def _difference(number: int, request: Request, before: Answer, after: Answer) -> Difference | None:
    texts = [before.text, after.text]
    if before.cut_at or after.cut_at:  # then the thoughts may be all that there is
        texts = [before.thoughts + before.text, after.thoughts + after.text]
    if texts[0] == texts[1] and before.calls == after.calls:
        return None
    same = next((n for n, (a, b) in enumerate(zip_longest(*texts)) if a != b), 0)
    old, new = values_of(before), values_of(after)
    changed = [path for path in old | new if old.get(path) != new.get(path)]
    has_fields = old and new and WHOLE not in old | new
    return Difference(
        number,
        same,
        len(changed) if has_fields else None,
        changed if has_fields else [],
        _excerpt(texts[0], same),
        _excerpt(texts[1], same),
        request.origin,
        changes_value=bool(agreement(request, kept_of(request, before), after).wrong),
    )


def _excerpt(text: str, place: int) -> str:
    start, end = max(place - QUOTED_BEFORE, 0), place + QUOTED_AFTER
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
