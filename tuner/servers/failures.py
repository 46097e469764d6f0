"""What an error of Ollama's means for the trial that met it."""

from tuner.core.outcome import Status, TrialFailed
from tuner.ollama import errors

_STATUSES = {
    errors.TimedOut: Status.TIMED_OUT,
    errors.PromptTooLong: Status.TRUNCATED,
    errors.Busy: Status.REFUSED,
    errors.OutOfMemory: Status.OUT_OF_MEMORY,
    errors.Killed: Status.INTERRUPTED,
    errors.BrokeOff: Status.STOPPED_EARLY,
}


def trial_failure(
    error: errors.OllamaError,
    logged: str = "",
    *,
    kernel_freed_memory: bool = False,
    may_quote: bool = True,
) -> TrialFailed:
    """Its reason is stored, so it keeps nothing that may quote a prompt or an answer."""
    said = str(error)
    if not isinstance(error, errors.TimedOut):  # which has the tuner's own words
        if may_quote:
            said, logged = errors.without_text(said), errors.known_words(logged)
        if logged not in said:
            error = errors.error_for(f"{error} {logged}")
            said = f"{said} (the log says: {logged})"
    # A kill is the configuration's own doing only if the kernel was short of memory meanwhile.
    if isinstance(error, errors.Killed) and kernel_freed_memory:
        return TrialFailed(Status.OUT_OF_MEMORY, f"the kernel ended it for lack of memory: {said}")
    statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return TrialFailed(next(statuses, Status.CRASHED), said)


def may_be_stuck(error: errors.OllamaError) -> bool:
    return not isinstance(error, errors.PromptTooLong | errors.Busy | errors.BrokeOff)
