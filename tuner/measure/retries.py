"""A failure is held against a configuration only if it happens again, or says what is wrong."""

from collections.abc import Callable
from typing import TypeVar

from tuner.core.outcome import Outcome, Status, TrialFailed

T = TypeVar("T")

# A configuration can cause each of these, and so can a moment.
_UNEXPLAINED = (Status.INTERRUPTED, Status.CRASHED, Status.REFUSED, Status.TIMED_OUT)
# What may be worth repeating for a configuration that has run before.
MAY_PASS = (*_UNEXPLAINED, Status.OUT_OF_MEMORY, Status.UNAVAILABLE)


def outcome_with_retry(attempt: Callable[[], Outcome]) -> Outcome:
    """A call that was given up for being slow waits for its second chance until the end."""
    outcome = attempt()
    if outcome.status in _UNEXPLAINED and not outcome.gave_up_after:
        return attempt()
    return outcome


def with_retry(attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except TrialFailed as failure:
        if failure.status not in _UNEXPLAINED:
            raise
    return attempt()
