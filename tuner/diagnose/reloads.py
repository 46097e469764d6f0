"""The rule about a model that is loaded again and again, and why."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise, takewhile
from statistics import fmean, median

from tuner.core.units import show_seconds
from tuner.core.values import Value
from tuner.diagnose.case import Case, Finding
from tuner.diagnose.fixes import set_variables
from tuner.ollama.log.events import RunnersCounted, Served
from tuner.ollama.log.load import Load
from tuner.ollama.log.wording import duration
from tuner.ollama.remote_client import entry_for

RECENT_LOADS = 5
NOTICEABLE_SECONDS = 2
OFTEN = 0.4  # loads for each request
_USUAL_STAY, _HOUR = 300, 3600
_KEEP_ALIVE = "OLLAMA_KEEP_ALIVE"
_SAME = "Have every client send the same options, or none, and keep them in the model."

Pair = tuple[Load, Load]


class Cause(Enum):
    FAILURE = auto()  # which has its own finding
    IDLE = auto()
    OTHER_MODEL = auto()
    OPTIONS = auto()
    CLIENT = auto()


def reloading(case: Case) -> Iterator[Finding]:
    call = case.call
    seconds = call.load if call else None
    keep = set_variables(case, {_KEEP_ALIVE: "1h"})
    if re.fullmatch(r"0+[a-z]*", case.variable(_KEEP_ALIVE)):
        evidence = f"{_KEEP_ALIVE} is 0, so every call loads the model again."
        yield Finding("reloading", evidence, keep, seconds)
    elif logged := _in_log(case, seconds):
        yield logged
    elif call and (was := entry_for(case.model, call.before)) and case.listed:
        old, new = was.get("context_length"), case.listed.get("context_length")
        if old != new or was.get("size") != case.listed.get("size"):
            what = f"num_ctx {old}" if old != new else "other options"
            evidence = f"The model was loaded with {what}, so this call had to load it again."
            fix = f"None is needed, unless clients take turns like this. {_SAME}"
            yield Finding("reloading", evidence, fix, seconds, fault=False)  # once may be chance
    elif call and call.dropped:
        evidence = "The server unloads the model as soon as it answers."
        yield Finding("reloading", evidence, keep, seconds)


def _in_log(case: Case, seconds: float | None) -> Finding | None:
    loads = case.loads[-RECENT_LOADS:]
    by_cause = defaultdict(list)
    for pair in pairwise(loads):
        if (cause := _cause(case, *pair)) is not Cause.FAILURE:
            by_cause[cause].append(pair)
    requests = sum(len(_requests(case, load)) for load in loads)
    if sum(map(len, by_cause.values())) < 2 or len(loads) < OFTEN * requests:
        return None
    cause, pairs = max(by_cause.items(), key=lambda item: len(item[1]))
    times = [load.seconds for load in loads if load.seconds]
    cost = f", in {show_seconds(fmean(times))} each" if times else ""
    why, fix = _explained(case, cause, pairs)
    evidence = f"The log shows {len(loads)} recent loads of this model{cost}, {why}."
    # To keep a model through hours without use is a choice, and a short load is no loss.
    is_cheap = bool(times) and fmean(times) < NOTICEABLE_SECONDS
    fault = cause is not Cause.IDLE or (_usual_pause(case, pairs) < _HOUR and not is_cheap)
    return Finding("reloading", evidence, fix, seconds, fault)


def _cause(case: Case, before: Load, after: Load) -> Cause:
    if any(f.load is before and f.complaints for f in case.history.trouble.failures):
        return Cause.FAILURE
    if _pause(case, before, after) >= _stay(case):
        return Cause.IDLE
    everything = case.history.loads
    others = everything[everything.index(before) + 1 : everything.index(after)]
    if any(_is_alone(load) for load in others):
        return Cause.OTHER_MODEL
    if before.options != after.options:
        return Cause.OPTIONS
    return Cause.OTHER_MODEL if others else Cause.CLIENT


def _explained(case: Case, cause: Cause, pairs: Sequence[Pair]) -> tuple[str, str]:
    if cause is Cause.OPTIONS:
        return f"with {_differences(pairs)}", _SAME
    if cause is Cause.IDLE:
        pause = _usual_pause(case, pairs)
        fix = set_variables(case, {_KEEP_ALIVE: "1h" if pause < _HOUR else "-1"})
        return f"after pauses of about {show_seconds(pause)} that outlast its keep_alive", fix
    if cause is Cause.CLIENT:
        return "with no long pause or change of options", (
            "Have no client send keep_alive 0 or run `ollama stop`. Clients that differ in an "
            "option which the log doesn't show have the same effect."
        )
    why = "and of others in between"
    if case.variable("OLLAMA_MAX_LOADED_MODELS") == "1":
        fix = set_variables(case, {"OLLAMA_MAX_LOADED_MODELS": None})
        return why, f"The server may hold only one model. {fix}"
    return why, "They don't fit together. Use fewer or smaller models, or less context."


def _differences(pairs: Sequence[Pair]) -> str:
    options = [load.options for pair in pairs for load in pair]
    values = {name: dict.fromkeys(_shown(one[name]) for one in options) for name in options[0]}
    differing = {name: seen for name, seen in values.items() if len(seen) > 1}
    return "; ".join(f"{name} {' or '.join(seen)}" for name, seen in differing.items())


def _shown(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)


def _is_alone(load: Load) -> bool:
    return load.events.last(RunnersCounted) == RunnersCounted(1)


def _requests(case: Case, load: Load) -> list[Served]:
    """A log doesn't say which model a request is for, so these are all that may be this one's."""
    later = case.history.loads[case.history.loads.index(load) + 1 :]
    beside = takewhile(lambda other: other.weights != load.weights and not _is_alone(other), later)
    shared = [r for other in beside for r in other.requests[1:] if r.embeds == load.only_embeds]
    return load.requests + shared


def _pause(case: Case, before: Load, after: Load) -> float:
    """0 where unknown."""
    earlier = _requests(case, before)
    return after.requests[0].started - earlier[-1].ended if earlier and after.requests else 0


def _usual_pause(case: Case, pairs: Sequence[Pair]) -> float:
    return median(_pause(case, *pair) for pair in pairs)


def _stay(case: Case) -> float:
    text = case.variable(_KEEP_ALIVE)
    if text.startswith("-"):
        return math.inf
    return int(text) if text.isdecimal() else duration(text) or _USUAL_STAY
