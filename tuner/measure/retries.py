"""The one policy for retries. A failure counts only if it happens again, or names its cause."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tuner.core.outcome import Outcome, Sample, Status, TrialFailed

T = TypeVar("T")

# A configuration can cause each of these, and so can chance. `measured` stands for a noisy sample.
ATTEMPTS = {
    Status.MEASURED: 3,
    Status.STOPPED_EARLY: 3,
    Status.INTERRUPTED: 3,
    Status.UNAVAILABLE: 2,
    Status.CRASHED: 2,
    Status.REFUSED: 2,
    Status.TIMED_OUT: 2,
}


def measured(attempt: Callable[[Outcome | None], Outcome]) -> Outcome:
    """Each attempt is given the outcome of the one before it."""
    outcomes: list[Outcome] = []
    while not outcomes or _deserves_another(outcomes):
        outcomes.append(attempt(outcomes[-1] if outcomes else None))
    retaken: list[Sample] = [each.sample for each in outcomes[:-1] if each.sample]
    # An answer that ends early is the model's whim, and says nothing against its settings.
    failed = sum(not each.sample and each.status is not Status.STOPPED_EARLY for each in outcomes)
    return replace(outcomes[-1], retaken=retaken, failed_attempts=failed)


def with_retry(attempt: Callable[[], T]) -> T:
    """The same policy, for work that gives something else than a timing."""
    failures: list[Outcome] = []
    while True:
        try:
            return attempt()
        except TrialFailed as failure:
            failures.append(Outcome(failure.status))
            if not _deserves_another(failures):
                raise


def _deserves_another(outcomes: list[Outcome]) -> bool:
    last = outcomes[-1]
    if (last.sample and not last.sample.noisy) or last.status is Status.TOO_SLOW:
        return False
    return sum(each.status is last.status for each in outcomes) < ATTEMPTS.get(last.status, 1)
