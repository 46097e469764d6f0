"""Rules about the parts of the wait: queue, load, and the work itself."""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from tuner.core.units import show_seconds
from tuner.diagnose.case import Case, Finding
from tuner.diagnose.fixes import set_variables
from tuner.diagnose.settings import too_many_threads
from tuner.ollama.log.events import LoadStalled, RunnersCounted, WarmingUp
from tuner.ollama.log.wording import duration, events_in
from tuner.ollama.remote_client import entry_for

QUEUE_SECONDS = 1.0  # less can be the server's own bookkeeping
RECENT_LOADS, RECENT_REQUESTS = 5, 20
LONG_ANSWER_TOKENS, LONG_THINKING_TOKENS = 400, 100
_KEEP_ALIVE = "OLLAMA_KEEP_ALIVE"


def queued(case: Case) -> Iterator[Finding]:
    call, seconds = case.call, None
    if call and call.unfinished == "queue":
        if any(too_many_threads(case)):
            return  # one token can then take this long
        evidence = (
            f"The model is loaded, but gave no token in {show_seconds(call.queue)}: other "
            "requests hold it, unless a single token takes longer than that."
        )
        seconds = call.queue
    elif call and call.queue > max(QUEUE_SECONDS, call.total / 20):
        evidence = f"The call waited {show_seconds(call.queue)} for other requests to end."
        if not case.history.events:
            evidence += " Or the server was saving a long prompt's cache, which only its log shows."
        seconds = call.queue
    elif call or not (evidence := _queue_in_log(case)):
        return
    more = set_variables(case, {"OLLAMA_NUM_PARALLEL": str(2 * case.slots)})
    fix = f"Send fewer requests at once, or add slots, each of which takes its own cache. {more}"
    yield Finding("queued", evidence, fix, seconds)


def _queue_in_log(case: Case) -> str:
    recent = case.history.requests[-RECENT_REQUESTS:]
    if refused := sum(request.status == 503 for request in recent):
        return f"{refused} of the last {len(recent)} requests were refused as the queue was full."
    if not case.load or any(line.count > 1 for line in case.load.events.of(RunnersCounted)):
        return ""
    recent = case.load.requests[-RECENT_REQUESTS:]
    # A request can't start before the one that held its slot ends. The log counts whole seconds.
    pairs = zip(recent, recent[case.slots :], strict=False)
    waits = [
        wait for a, b in pairs if (wait := a.ended - (b.ended - b.seconds)) > 2 + QUEUE_SECONDS
    ]
    if len(waits) < 2:
        return ""
    return (
        f"{len(waits)} of the last {len(recent)} requests came while every slot was busy, and "
        f"waited up to {show_seconds(max(waits))}."
    )


def reloading(case: Case) -> Iterator[Finding]:
    call, loads = case.call, case.loads[-RECENT_LOADS:]
    times = [load.seconds for load in loads if load.seconds]
    seconds = call.load if call else None
    alive = case.variable(_KEEP_ALIVE)
    keep = set_variables(case, {_KEEP_ALIVE: "1h"})
    if re.fullmatch(r"0+[a-z]*", alive):
        evidence = f"{_KEEP_ALIVE} is 0, so every call loads the model again."
        yield Finding("reloading", evidence, keep, seconds)
        return
    differing = [
        f"{name} {' or '.join(map(str, values))}"
        for name in ("num_ctx", "num_batch", "num_thread", "num_gpu")
        if len(values := dict.fromkeys(x.settings[name] for x in loads if name in x.settings)) > 1
    ]
    same = "Have every client send the same options, or none, and keep them in the model."
    if len(loads) >= 3 and len(loads) >= 0.4 * sum(len(load.requests) for load in loads):
        everything = case.history.loads
        swapped = any(
            a.weights != b.weights for a, b in pairwise(everything[everything.index(loads[0]) :])
        )
        cost = f", in {show_seconds(fmean(times))} each" if times else ""
        evidence = f"The log shows {len(loads)} recent loads of this model{cost}"
        if differing:
            yield Finding("reloading", f"{evidence}, with {'; '.join(differing)}.", same, seconds)
        elif swapped:
            fix = "Use fewer or smaller models, and check OLLAMA_MAX_LOADED_MODELS."
            yield Finding("reloading", f"{evidence}, and of others in between.", fix, seconds)
        else:
            fix = f"Have no client send a short keep_alive, and keep it longer. {keep}"
            yield Finding("reloading", f"{evidence}.", fix, seconds)
    elif call and (was := entry_for(case.model, call.before)) and case.listed:
        old, new = was.get("context_length"), case.listed.get("context_length")
        if old != new or was.get("size") != case.listed.get("size"):
            what = f"num_ctx {old}" if old != new else "other options"
            evidence = f"The model was loaded with {what}, so this call had to load it again."
            fix = f"None is needed, unless clients take turns like this. {same}"
            yield Finding("reloading", evidence, fix, seconds, fault=False)  # once may be chance
    elif call and call.dropped:
        yield Finding(
            "reloading", "The server unloads the model as soon as it answers.", keep, seconds
        )


def slow_load(case: Case) -> Iterator[Finding]:
    call = case.call
    logged = case.history.last_load.events
    if (events_in(str(call.failure or "")) if call else logged).last(LoadStalled):
        evidence = "Ollama gave up on a load that stalled."
        longer = max(round(duration(case.variable("OLLAMA_LOAD_TIMEOUT")) / 30), 30)
        fix = set_variables(case, {"OLLAMA_LOAD_TIMEOUT": f"{longer}m"})
    elif call and call.unfinished == "load" and call.load > call.queue:
        if logged.last(WarmingUp) and any(too_many_threads(case)):
            return  # the weights were read, and its first token is what takes so long
        evidence = f"The model was still loading after {show_seconds(call.load)}."
        fix = "To see the rest, give a longer --timeout. To pay this only once, keep it loaded. "
        fix += set_variables(case, {_KEEP_ALIVE: "-1"})
    else:
        return
    advice = "Keep the models on a fast local disk, not on a share or a folder of a VM's host."
    yield Finding("slow-load", evidence, f"{advice} {fix}", call.load if call else None)


def long_answer(case: Case) -> Iterator[Finding]:
    call = case.call
    if not call or call.answer is None or not case.own_prompt:
        return
    seconds, more = call.answer + call.thinking, "at least " * (call.unfinished == "answer")
    if call.thinking_tokens >= LONG_THINKING_TOKENS and call.thinking > call.work / 3:
        evidence = f"The model thought for {show_seconds(call.thinking)} before it answered."
        fix, seconds = (
            "If the task allows, send think: false (`--think off` times it).",
            call.thinking,
        )
    elif call.answer_tokens >= LONG_ANSWER_TOKENS and seconds > call.work * 2 / 3:
        evidence = (
            f"Writing {more}{call.answer_tokens} tokens is {seconds / call.work:.0%} of the work."
        )
        fix = "Ask for a shorter answer or send num_predict, and stream it to show it as it comes."
    else:
        return
    yield Finding("long-answer", evidence, fix, seconds, fault=False)


def at_hardware_limit(case: Case) -> Iterator[Finding]:
    if case.call and case.limit and case.near_limit:
        yield Finding(
            "at-hardware-limit",
            f"Prompt and answer took {show_seconds(case.call.work)}, and this hardware needs an "
            f"estimated {show_seconds(case.limit.prompt + case.limit.answer)} for them.",
            "Settings can give little. A smaller model or quantization, a shorter prompt or "
            "answer, or faster hardware can give more: `tune plan` compares them.",
            fault=False,
        )
