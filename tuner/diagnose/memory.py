"""Rules about the context, and about what doesn't fit."""

from collections.abc import Iterator

from tuner.core.units import show_bytes
from tuner.diagnose.case import Case, Finding
from tuner.diagnose.fixes import set_option, set_variables
from tuner.diagnose.gpus import fits_one_gpu, why_no_gpu
from tuner.knobs.context import roomy_context
from tuner.ollama.errors import Killed, OutOfMemory, error_for
from tuner.ollama.log.events import Events, KilledForMemory, PromptCut, Served
from tuner.ollama.log.history import last_words
from tuner.ollama.service_kind import Kind

SMALLEST_CONTEXT = 2048  # that is advised without knowing the prompt
GPU_RESERVE = 2**30  # roughly what a card needs beside weights and cache
_RECOUNT_TOKENS = 12  # our nonce, and an answer that splits differently when it is read again


def prompt_truncated(case: Case) -> Iterator[Finding]:
    call = case.call
    sent = read = 0
    dropped = "start"
    if call and case.own_prompt:
        sent, read = call.prompt_tokens, call.tokens_read
    guessed = bool(call and "prompt" in call.estimated)
    # A prompt is cut to between half the context and all of it.
    cut = sent > max(read + _RECOUNT_TOKENS, case.context) * (1.3 if guessed else 1)
    if cut and (case.context or sent > 1.05 * read):
        subject = "Your prompt"
        if call and call.turn > 1:
            subject, dropped = f"Turn {call.turn}", "oldest messages"
        evidence = f"{subject} has {'about ' * guessed}{sent} tokens, and the model gets {read}."
    else:
        logs = [load.events for load in case.loads] if case.history.loads else [case.history.events]
        logged = (cut for events in logs for cut in events.of(PromptCut))
        cuts = [(cut.sent, cut.kept) for cut in logged if cut.sent > case.context]
        if not cuts:
            return
        sent, read = max(cuts)
        evidence = f"The log shows that a prompt of {sent} tokens was cut to {read}" + (
            f", and {len(cuts) - 1} more were cut." if len(cuts) > 1 else "."
        )
    trained = case.trained_context or 2**20
    if sent >= trained:
        fix = f"The model holds {trained} tokens at most. Shorten the prompt, or use another model."
    else:
        answer = call.answer_tokens if call else 0
        fix = _set_context(case, roomy_context(sent + answer, trained))
    yield Finding(
        "prompt-truncated", f"{evidence} Ollama drops the {dropped}, without an error.", fix
    )


def context_oversized(case: Case) -> Iterator[Finding]:
    """Only where it does harm: a large context that fits costs next to nothing."""
    cache, weights = case.cache_bytes, case.model_bytes
    crowded = bool(_spill(case) or _memory_failure(case))
    splits = case.gpus_used > 1 and fits_one_gpu(case, weights)
    splits = (
        splits and case.load is not None and not fits_one_gpu(case, case.load.at_least(on_gpu=True))
    )
    hoards = not case.gpu_share and (
        cache > max(4 * weights, 2**30) or cache > (case.memory_bytes or 2**60) / 2
    )
    if not case.context or not (hoards or ((crowded or splits) and cache > weights / 5)):
        return
    size = _enough_context(case)
    if size < case.context and case.slots == 1:
        fix = _set_context(case, size)
    elif case.slots > 1:
        fix = set_variables(case, {"OLLAMA_NUM_PARALLEL": "1"})
        fix = f"More slots can't speed up a lone request. {fix}"
    else:
        return
    slots = f" for each of {case.slots} parallel slots" if case.slots > 1 else ""
    call = case.call
    used = f" Your call used {_needed(case)}." if call and call.work and case.own_prompt else ""
    yield Finding(
        "context-oversized",
        f"A context of {case.context} tokens{slots} takes {show_bytes(cache)}, beside "
        f"{show_bytes(weights)} of weights.{used}",
        fix,
        case.lost_seconds if crowded else None,
    )


def cpu_spill(case: Case) -> Iterator[Finding]:
    if not (evidence := _spill(case)):
        return
    load, free = case.load, sum(map(case.free_bytes, case.gpus))
    need = (load.at_least() if load else 0) or case.model_bytes + case.cache_bytes
    if free and need:
        evidence += f" It needs {show_bytes(need)}, and {show_bytes(free)} was free there."
    forced = case.options.get("num_gpu", -1)
    if load and not case.call and load.layers_requested is not None:
        forced = load.layers_requested
    others = [e["name"] for e in (case.call.during if case.call else []) if e != case.listed]
    if forced > 0:
        fix = f"num_gpu is fixed at {forced}. Take it out, so that Ollama places the layers."
    elif load and load.layers and need + GPU_RESERVE * len(case.gpus) < free:
        fix = f"It may fit if forced. {set_option(case, 'num_gpu', load.layers[1])}"
    elif any(context_oversized(case)):
        fix = "Shrink the context, as under context-oversized."
    elif others:
        fix = f"Other models hold memory too. Free it with `ollama stop {others[0]}`."
    else:
        fix = "Use a smaller quantization or model: `tune plan` shows which ones fit."
    yield Finding("cpu-spill", evidence, fix, case.lost_seconds)


def out_of_memory(case: Case) -> Iterator[Finding]:
    if not (words := _memory_failure(case)):
        return
    load = case.load
    batch = int(case.effective.get("num_batch") or 512)
    if any(context_oversized(case)):
        fix = "Shrink the context, as under context-oversized."
    elif load and load.layers and load.layers[0] and case.gpu_share != 1:
        fewer = load.layers[0] - max(load.layers[0] // 7, 1)
        fix = f"Ollama put too many layers on the GPU. {set_option(case, 'num_gpu', fewer)}"
    elif load and load.seconds is not None and batch > 64:
        fix = f"It loads, but a batch doesn't fit. {set_option(case, 'num_batch', batch // 2)}"
    else:
        fix = "Free memory, or use a smaller context or quantization: `tune plan` shows what fits."
    yield Finding("out-of-memory", f"Ollama said: {words}", fix)


def _spill(case: Case) -> str:
    share, load = case.gpu_share, case.load
    if share is None or why_no_gpu(case):
        return ""
    total = sum(gpu.total_bytes for gpu in case.gpus)
    if load and case.kind is Kind.WINDOWS and 0 < total < load.at_least(on_gpu=True):
        excess = show_bytes(load.at_least(on_gpu=True) - total)
        return f"{excess} more is placed on the GPU than it has, so Windows lends it main memory."
    if case.spilled_experts:
        return f"The experts of {case.spilled_experts} layers run on the CPU."
    if share > 0.995 or not (share or case.gpus):
        return ""
    if load and load.layers:
        return f"Only {load.layers[0]} of {load.layers[1]} layers are on the GPU."
    return f"Only {share:.0%} of the model is on the GPU."


def _memory_failure(case: Case) -> str:
    """In a log, only one that no answer has followed."""
    if call := case.call:
        failure = call.failure
        if not failure:
            return ""
        if isinstance(failure, OutOfMemory | Killed):
            return str(failure)
    events = case.load.events if case.load else case.history.events
    answered = (n for n, e in enumerate(events) if isinstance(e, Served) and e.status == 200)
    words = last_words(Events(events[max(answered, default=0) :]))
    killed = events.last(KilledForMemory)
    if killed and not case.call:
        return "the kernel ended it for lack of memory"
    return words if isinstance(error_for(words), OutOfMemory | Killed) else ""


def _needed(case: Case) -> int:
    call = case.call
    return call.prompt_tokens + call.answer_tokens if call and case.own_prompt else 0


def _enough_context(case: Case) -> int:
    if needed := _needed(case):
        return max(roomy_context(needed, case.trained_context or 2**20), SMALLEST_CONTEXT)
    room = sum(case.free_bytes(gpu) - GPU_RESERVE for gpu in case.gpus) - case.model_bytes
    # Half of what the cache alone could take, as the compute buffers grow with it.
    fitting = int(room / 2 / case.cache_bytes * case.context * case.slots) // 1024 * 1024
    return max(min(fitting, case.context // 2), SMALLEST_CONTEXT)


def _set_context(case: Case, size: int) -> str:
    """Where it is set today, since a request outranks the model and the model the server."""
    asked = case.variable("OLLAMA_CONTEXT_LENGTH")
    if "num_ctx" not in case.options and asked == str(case.context) and case.call:
        return set_variables(case, {"OLLAMA_CONTEXT_LENGTH": str(size)})
    return set_option(case, "num_ctx", size)
