"""Rules about the parts of the wait: queue, load, and the work itself."""

from collections.abc import Iterator
from itertools import pairwise

from tuner.core.units import show_seconds
from tuner.diagnose.case import Case, Finding
from tuner.diagnose.fixes import set_variables
from tuner.diagnose.settings import too_many_threads
from tuner.ollama.log.events import (
    CacheNotRewound,
    LoadAbandoned,
    LoadStalled,
    PromptRead,
    RunnersCounted,
    WarmingUp,
)
from tuner.ollama.log.wording import duration, events_in

QUEUE_SECONDS = 1.0  # less can be the server's own bookkeeping
RECENT_REQUESTS = 20
LONG_PROMPT_TOKENS, FEWEST_TURNS = 1000, 4  # so many lengths seldom rise by chance
LONG_ANSWER_TOKENS, LONG_THINKING_TOKENS = 400, 100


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
    statuses = case.history.statuses
    if statuses[503]:
        return f"{statuses[503]} of {statuses.total()} requests were refused as the queue was full."
    if not case.load or any(line.count > 1 for line in case.load.events.of(RunnersCounted)):
        return ""
    recent = [r for r in case.load.requests if not r.failed and not r.embeds][-RECENT_REQUESTS:]
    # A request can't start before the one that held its slot ends. The log counts whole seconds.
    pairs = zip(recent, recent[case.slots :], strict=False)
    waits = [wait for a, b in pairs if (wait := a.ended - b.started) > 2 + QUEUE_SECONDS]
    if len(waits) < 2:
        return ""
    return (
        f"{len(waits)} of the last {len(recent)} requests came while every slot was busy, and "
        f"waited up to {show_seconds(max(waits))}."
    )


def prompts_reread(case: Case) -> Iterator[Finding]:
    """The cache leaves a conversation little to read. Without it, each turn reads a little more."""
    logged = case.load.events.of(PromptRead) if case.load and case.is_log_alone else []
    reads = [read.tokens for read in logged if read.tokens >= LONG_PROMPT_TOKENS][-RECENT_REQUESTS:]
    growing = [new for old, new in pairwise(reads) if old < new < 1.5 * old]
    if len(growing) >= max(FEWEST_TURNS, 0.8 * (len(reads) - 1)):
        yield Finding(
            "cache-broken",
            f"{len(growing)} prompts were each read in full and were a little longer than the one "
            f"before, up to {growing[-1]} tokens. That looks like a conversation without a cache.",
            "Keep the system text, the tools and earlier messages the same from turn to turn. "
            "`tune record` and a diagnosis of its file show what changes.",
        )
    elif case.is_log_alone and (count := _unrewound(case)):
        # The log doesn't say how much a prompt shared with the one before, so this may be no loss.
        yield Finding(
            "cache-broken",
            f"{count} long prompt{'s were' if count > 1 else ' was'} read from the start, as this "
            "model's cache can't go back to where two prompts part.",
            "None is needed for unrelated prompts. In a conversation, only add messages at the "
            "end: `tune record` and a diagnosis of its file show what changes.",
            fault=False,
        )


def _unrewound(case: Case) -> int:
    events = (case.load or case.history).events
    steps = [event for event in events if isinstance(event, CacheNotRewound | PromptRead)]
    return sum(
        isinstance(first, CacheNotRewound)
        and isinstance(then, PromptRead)
        and then.tokens >= LONG_PROMPT_TOKENS
        for first, then in pairwise(steps)
    )


def slow_load(case: Case) -> Iterator[Finding]:
    call = case.call
    load = case.history.last_load if call else case.load
    logged = load.events if load else case.history.events
    if not call and logged.last(LoadAbandoned):
        evidence = "The client left before the model was loaded, which ends the load."
        fix = "Give the client a longer timeout, or load the model first with `ollama run`."
    elif (events_in(str(call.failure or "")) if call else logged).last(LoadStalled):
        evidence = "Ollama gave up on a load that stalled."
        longer = max(round(duration(case.variable("OLLAMA_LOAD_TIMEOUT")) / 30), 30)
        fix = set_variables(case, {"OLLAMA_LOAD_TIMEOUT": f"{longer}m"})
    elif call and call.unfinished == "load" and call.load > call.queue:
        if logged.last(WarmingUp) and any(too_many_threads(case)):
            return  # the weights were read, and its first token is what takes so long
        evidence = f"The model was still loading after {show_seconds(call.load)}."
        fix = "To see the rest, give a longer --timeout. To pay this only once, keep it loaded. "
        fix += set_variables(case, {"OLLAMA_KEEP_ALIVE": "-1"})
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
