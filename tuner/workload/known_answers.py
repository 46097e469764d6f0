"""The right answers that users keep beside their requests."""

import difflib
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from tuner.core.errors import BadInput
from tuner.workload.fields import BODY_KEYS, EXPECTED_KEYS, objects
from tuner.workload.request import Request

MAX_JUDGED = 50  # No more requests are answered, however many a workload has.
ENOUGH_REQUESTS = 30  # With fewer, a change in one answer of ten often goes unseen.
# Data sets keep the right answer under these names, and other things too.
_MAYBE_EXPECTED = {
    *("answer", "label", "output", "target", "reference", "response", "completion"),
    *("gold", "truth", "correct", "solution"),
}


def expected_in(*holders: dict[str, Any]) -> Any:
    """None where there is none. A blank one is an empty cell, whose answer isn't known."""
    for holder in holders:
        _refuse_strays(holder)
    found = [
        (name, value)
        for holder in holders
        for name, value in holder.items()
        if name in EXPECTED_KEYS and value is not None and str(value).strip()
    ]
    if any(value != found[0][1] for _, value in found):
        names = " and ".join(f"`{name}`" for name, _ in found)
        raise ValueError(f"it has two known answers, in {names}. Keep one.")
    return found[0][1] if found else None


def may_be_expected(name: str) -> bool:
    return bool(_MAYBE_EXPECTED & set(re.split(r"[\s_.-]+", name.lower())[-1:])) or _is_near(name)


def _is_near(name: str) -> bool:
    start = name.strip().lower()[: len("expected")]
    return bool(difflib.get_close_matches(start, ["expected"], cutoff=0.8))


def _refuse_strays(holder: dict[str, Any]) -> None:
    """They would be sent to Ollama, and judge nothing."""
    strays = [name for name in holder if name not in BODY_KEYS and _is_near(name)]
    for part in objects([holder.get("options"), *objects(holder.get("messages"))[-1:]]):
        strays += [name for name in part if name.lower() in EXPECTED_KEYS]
    if strays:
        raise ValueError(
            f"`{strays[0]}` seems to be a known answer. Write it as `expected`, at the top of "
            'the request: {"prompt": "…", "expected": {"order": 7}}.'
        )


def doubt_about(requests: Sequence[Request]) -> str:
    """A sentence on a field that may be meant as a known answer, or nothing."""
    for request in requests:
        for name in request.payload if request.expected is None else ():
            if may_be_expected(name):
                return (
                    f"{request.origin} has `{name}`, which is sent as it is. If that is the "
                    "right answer, rename it to `expected`."
                )
    return ""


def distinct(requests: Sequence[Request]) -> list[Request]:
    """Each once. Of equal ones, it is the first that has a known answer."""
    found: dict[str, Request] = {}
    for request in requests:
        earlier = found.setdefault(request.sha256, request)
        if earlier.expected is None and request.expected is not None:
            found[request.sha256] = request
        elif request.expected not in (None, earlier.expected):
            raise BadInput(
                f"{earlier.origin} and {request.origin} are the same request, with different "
                "known answers. Correct one, or remove it."
            )
    return list(found.values())


def sampled(requests: Sequence[Request]) -> list[Request]:
    """Those with known answers come first. Their hashes shuffle a file that is sorted."""
    ordered = sorted(distinct(requests), key=lambda each: (each.expected is None, each.sha256))
    return ordered[:MAX_JUDGED]


def digest_of(requests: Sequence[Request]) -> str:
    """It is empty without known answers."""
    known = {each.sha256: each.expected for each in requests if each.expected is not None}
    text = json.dumps(known, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if known else ""
