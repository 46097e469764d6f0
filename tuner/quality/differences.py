"""Where two configurations' answers differ."""

from collections.abc import Sequence
from itertools import zip_longest

from tuner.core.comparison import Comparison, Difference
from tuner.quality.answers import Answer
from tuner.quality.json_text import as_call, json_in, leaves, opens_json
from tuner.workload.request import Request

QUOTED_BEFORE, QUOTED_AFTER = 15, 30  # characters around the first difference
LABEL_CHARACTERS = 80
WHOLE = ""  # An answer without fields has its value under this name.
_JSON_SHARE = 0.3  # With less JSON than this before its last words, an answer is prose.


def compare(
    requests: Sequence[Request], before: Sequence[Answer], after: Sequence[Answer]
) -> Comparison:
    """It goes as far as both have answered."""
    rows = list(zip(requests, before, after, strict=False))
    found = [each for number, row in enumerate(rows, 1) if (each := _difference(number, *row))]
    limits = [answer.cut_at for _, *answers in rows for answer in answers if answer.cut_at]
    return Comparison(len(rows), found, min(limits, default=None))


def values_of(request: Request, answer: Answer) -> dict[str, str]:
    """What a program would take from an answer, by field. Prose has none."""
    if calls := list(map(as_call, answer.calls)):
        return dict(leaves(calls if len(calls) > 1 else calls[0]))
    text = answer.text.strip()
    found = json_in(text)
    if found.is_last or found.share >= _JSON_SHARE:
        return dict(leaves(found.values if len(found.values) > 1 else found.values[0]))
    if opens_json(text) and (not found.values or answer.cut_at):
        return {WHOLE: "".join(text.split())}
    if not answer.cut_at and len(text) <= LABEL_CHARACTERS:
        return {WHOLE: text.casefold()}
    return {"tool call": "none"} if request.tools else {}


def _difference(number: int, request: Request, before: Answer, after: Answer) -> Difference | None:
    texts = [before.text, after.text]
    if before.cut_at or after.cut_at:  # then the thoughts may be all that there is
        texts = [before.thoughts + before.text, after.thoughts + after.text]
    if texts[0] == texts[1] and before.calls == after.calls:
        return None
    same = next((n for n, (a, b) in enumerate(zip_longest(*texts)) if a != b), 0)
    old, new = values_of(request, before), values_of(request, after)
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
        changes_value=bool(old and changed),
    )


def _excerpt(text: str, place: int) -> str:
    start, end = max(place - QUOTED_BEFORE, 0), place + QUOTED_AFTER
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
