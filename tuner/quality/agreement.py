"""Whether an answer gives a program the same values as the reference's answer does."""

import hmac
from collections.abc import Collection

from tuner.core.comparison import Kept, Mark
from tuner.quality.answers import Answer
from tuner.quality.json_text import as_call, json_in, leaves, opens_json, shown
from tuner.workload.request import Request

LABEL_CHARACTERS = 80
WHOLE = ""  # An answer without fields has its value under this name.
_JSON_SHARE = 0.3  # With less JSON than this before its last words, an answer is prose.
_FORMS = {"call": "a tool call", "json": "bare JSON", "text": "text"}


def values_of(answer: Answer) -> dict[str, str]:
    """What a program would take from an answer, by field. Prose has none."""
    if calls := list(map(as_call, answer.calls)):
        return dict(leaves(calls if len(calls) > 1 else calls[0]))
    text = answer.text.strip()
    found = json_in(text)
    if found.is_last or found.share >= _JSON_SHARE:
        return dict(leaves(found.values if len(found.values) > 1 else found.values[0]))
    if opens_json(text) and (not found.values or answer.cut_at):
        return {WHOLE: "".join(text.split())}
    is_label = not answer.cut_at and not answer.failed and len(text) <= LABEL_CHARACTERS
    return {WHOLE: text.casefold()} if is_label else {}


def kept_of(request: Request, answer: Answer, only: Collection[str] | None = None) -> Kept:
    """All of its values and its form, or `only` the values of some names."""
    values = {n: value for n, value in values_of(answer).items() if only is None or n in only}
    return Kept(_hashed(request, values), _form(answer) if only is None else "")


def kept_word_for_word(request: Request, answer: Answer) -> Kept:
    """Prose is then one value."""
    return Kept(_hashed(request, _values_or_words(answer)), _form(answer))


def agreement(request: Request, kept: Kept, answer: Answer) -> Mark:
    count, form = len(kept.values), _form(answer)
    # A program that has coped with words around the JSON can do without them.
    if kept.form and form != kept.form and (kept.form, form) != ("text", "json"):
        return Mark(0, max(count, 1), [f"it is {_FORMS[form]}, not {_FORMS[kept.form]}"])
    if not count:
        return Mark()
    own = {} if answer.failed else _values_or_words(answer)
    hashed = _hashed(request, own)
    differing = [
        f"{name or 'the answer'} is {shown(value) if name == WHOLE else value}"
        for (name, value), key in zip(own.items(), hashed, strict=True)
        if kept.values.get(key) != hashed[key] and (kept.form or key in kept.values)
    ]
    added = len(hashed.keys() - kept.values.keys()) if kept.form else 0
    right = max(len(kept.values.items() & hashed.items()) - added, 0)
    return Mark(right, count, differing or ["a field is missing"] * (right < count))


def _values_or_words(answer: Answer) -> dict[str, str]:
    return values_of(answer) or {WHOLE: answer.text.strip().casefold()}


def _form(answer: Answer) -> str:
    text = answer.text.strip()
    is_bare = text.startswith(("{", "[")) and json_in(text).share == 1
    return "call" if answer.calls else "json" if is_bare else "text"


def _hashed(request: Request, values: dict[str, str]) -> dict[str, str]:
    """The request's text is the key, so that no one can guess a label from a stored study."""
    key = request.text.encode()

    def digest(text: str) -> str:
        return hmac.digest(key, text.encode(errors="replace"), "sha256").hex()[:12]

    return {digest(name): digest(value) for name, value in values.items()}
