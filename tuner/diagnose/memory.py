"""Rules about the context, and about what doesn't fit."""

import math
import re
from collections.abc import Iterator

from tuner.core.units import show_bytes
from tuner.core.values import Config
from tuner.diagnose.case import Case, Finding
from tuner.diagnose.fixes import remove_option, set_option, set_variables, update
from tuner.diagnose.gpus import fits_one_gpu
from tuner.diagnose.spills import margin_fix, needed_bytes, override_fix, spill_of
from tuner.knobs.context import roomy_context
from tuner.knobs.margin import PROJECTOR_ON_GPU
from tuner.knobs.offload import AUTOMATIC
from tuner.ollama.errors import Killed, OutOfMemory
from tuner.ollama.log.complaints import Complaint, lacks_memory
from tuner.ollama.log.events import (
    ContextShifted,
    Events,
    KilledForMemory,
    MessagesDropped,
    ProjectorOnCpu,
    PromptCut,
    SlotReleased,
)
from tuner.ollama.log.history import last_words
from tuner.ollama.log.load import Load

SMALLEST_CONTEXT = 2048  # that is advised without knowing the prompt
GPU_RESERVE = 2**30  # roughly what a card needs beside weights and cache
EARLIER_LOADS = 20
_MAIN_MEMORY = re.compile(
    r"system memory|for system|cpu_buffer|CPU buffer|OutOfHost|bad_alloc|signal: killed|The kernel"
)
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
        cuts = [(cut.sent, cut.kept) for cut in _logged_cuts(case) if cut.sent > case.context]
        if not cuts:
            yield from _overflowed(case)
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


def _overflowed(case: Case) -> Iterator[Finding]:
    """These lines don't say by how much."""
    events = (case.load or case.history).events if case.is_log_alone else Events()
    if events.last(MessagesDropped):
        evidence = "A chat outgrew the context. Ollama drops its oldest messages"
    elif shift := events.last(ContextShifted):
        evidence = f"An answer filled the context. Ollama drops {shift.dropped} early tokens"
    else:
        return
    fix = _set_context(case, 2 * case.context) if case.context else "Raise num_ctx."
    yield Finding("prompt-truncated", f"{evidence}, without an error.", fix)


def _logged_cuts(case: Case) -> Iterator[PromptCut]:
    """Where several models are loaded, a cut is the latest one's whose context can explain it."""
    loads = case.history.loads
    if not loads:
        yield from case.history.events.of(PromptCut)
    for count, latest in enumerate(loads, 1):
        for cut in latest.events.of(PromptCut):
            able = (load for load in reversed(loads[:count]) if _can_cut(load, cut))
            if next(able, latest) in case.loads:
                yield cut


def _can_cut(load: Load, cut: PromptCut) -> bool:
    context = int(load.settings.get("num_ctx") or 0)
    return not load.only_embeds and cut.kept <= context <= min(2 * cut.kept, cut.sent)


def context_oversized(case: Case) -> Iterator[Finding]:
    """Only where it does harm: a large context that fits costs next to nothing."""
    cache, weights = case.cache_bytes, case.model_bytes
    crowded = bool(spill_of(case) and not _setting_fix(case))
    crowded |= bool(_memory_failure(case))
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
        fix, cure = _set_context(case, size), Config(num_ctx=size)
    elif case.slots > 1:
        fix, cure = _one_slot(case), Config(num_parallel=1)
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
        cure=cure,
    )


def cpu_spill(case: Case) -> Iterator[Finding]:
    if evidence := spill_of(case):
        need, free = needed_bytes(case), case.room_bytes
        if free and need:
            evidence += f" The whole model needs {show_bytes(need)}, and"
            evidence += f" {show_bytes(free)} was free on the GPU{'s' * (len(case.gpus) > 1)}."
        cure: Config = {"num_gpu": AUTOMATIC} if _too_few_layers_forced(case) else {}
        fix = _spill_fix(case, need, free)
        yield Finding("cpu-spill", evidence, fix, case.lost_seconds, cure=cure)
    elif case.gpu_share and case.load and case.load.events.last(ProjectorOnCpu):
        evidence = "The vision projector runs on the CPU, so each image is read slowly."
        if case.variable(PROJECTOR_ON_GPU.variable):
            fix = f"{PROJECTOR_ON_GPU.variable} asks for that. Unset it if you send images."
            yield Finding("cpu-spill", evidence, fix, fault=False)
        else:
            yield Finding("cpu-spill", evidence, _projector_fix(case))


def earlier_spill(case: Case) -> Iterator[Finding]:
    """With other options it may have been mended since. With the same it can happen again."""
    if not (case.is_log_alone and case.load) or spill_of(case):
        return
    earlier = case.loads[-EARLIER_LOADS:-1]
    spilled = [load for load in earlier if load.requests and spill_of(case.at(load))]
    alike = [load for load in spilled if load.options == case.load.options]
    if spilled:
        then = case.at((alike or spilled)[-1])
        finding = next(cpu_spill(then))
        options = "the same options" if alike else f"other options (num_ctx {then.context})"
        evidence = f"The latest load fits, but an earlier one with {options} didn't."
        fix = finding.fix if alike else "None is needed, unless a client still sends those."
        yield Finding("cpu-spill", f"{evidence} {finding.evidence}", fix, fault=bool(alike))


def _spill_fix(case: Case, need: int, free: int) -> str:
    """The smallest change comes first."""
    load = case.load
    others = [e["name"] for e in (case.call.during if case.call else []) if e != case.listed]
    total = sum(gpu.total_bytes for gpu in case.gpus)
    reserve = GPU_RESERVE * max(len(case.gpus), 1)
    smaller = "Use a smaller quantization or model: `tune plan` shows which ones fit."
    if fix := _setting_fix(case):
        return fix
    if load and load.layers and 0 < need < free - reserve:
        return f"It may fit if forced. {set_option(case, 'num_gpu', load.layers[1])}"
    if any(context_oversized(case)):
        if case.model_bytes > total > 0:
            return f"A smaller context helps, but the weights alone don't fit. {smaller}"
        return "Shrink the context, as under context-oversized."
    if others:
        return f"Other models hold memory too. Free it with `ollama stop {others[0]}`."
    if 0 < need < total - reserve:
        return "It fits once other programs and models leave the GPU: `ollama ps` lists models."
    if not case.cache_bytes or case.model_bytes < free - reserve:
        return "Use a smaller context, quantization or model: `tune plan` shows what fits."
    return smaller


def _setting_fix(case: Case) -> str:
    """Where a setting keeps a part of the model off the GPU, and not a lack of memory."""
    if forced := _too_few_layers_forced(case):
        why = f"num_gpu is fixed at {forced}, so Ollama can't place the layers."
        return f"{why} {remove_option(case, 'num_gpu')}"
    return override_fix(case) or margin_fix(case)


def _too_few_layers_forced(case: Case) -> int:
    """Their number, or 0."""
    load, forced = case.load, case.options.get("num_gpu", AUTOMATIC)
    if load and not case.call and load.layers_requested is not None:
        forced = load.layers_requested
    return int(forced) if 0 < forced < (load.layers[1] if load and load.layers else math.inf) else 0


def _projector_fix(case: Case) -> str:
    spare = case.room_bytes - needed_bytes(case)
    if spare > 2 * GPU_RESERVE:
        why = f"{show_bytes(spare)} is left for it, but early 0.30 releases don't look at that."
        return f"{why} {update(case)}"
    return "Leave it about 2 GB on the GPU, with a smaller context or quantization."


def out_of_memory(case: Case) -> Iterator[Finding]:
    if not (failure := _memory_failure(case)):
        return
    evidence, load = failure
    case = case.at(load) if load else case
    batch = int(case.effective.get("num_batch") or 512)
    room = sum(gpu.total_bytes for gpu in case.gpus)
    forced = load and (load.layers_requested or 0) > 0
    smaller = "Free memory, or use a smaller context or quantization: `tune plan` shows what fits."
    if any(context_oversized(case)):
        fix = "Shrink the context, as under context-oversized."
    elif load and (case.slots > 1 or case.context > SMALLEST_CONTEXT) and _has_no_cache(load):
        half = _set_context(case, max(case.context // 2, SMALLEST_CONTEXT))
        fix = f"The context's cache doesn't fit. {_one_slot(case) if case.slots > 1 else half}"
    elif _MAIN_MEMORY.search(evidence):  # fewer layers on the GPU would make it worse
        fix = f"It is main memory that ran out. {smaller}"
    elif not (load and load.layers and case.gpu_share):
        fix = smaller
    elif forced and case.model_bytes > room > 0:
        fix = f"num_gpu forces more onto the GPU than it holds. {remove_option(case, 'num_gpu')}"
    elif case.gpu_share != 1 or case.model_bytes > 0.9 * room > 0:
        fewer = load.layers[0] - max(load.layers[0] // 7, 1)
        fix = f"Ollama put too many layers on the GPU. {set_option(case, 'num_gpu', fewer)}"
    elif load.seconds is not None and batch > 64:
        fix = f"It loads, but a batch doesn't fit. {set_option(case, 'num_batch', batch // 2)}"
    else:
        fix = smaller
    yield Finding("out-of-memory", evidence, fix)


def _has_no_cache(load: Load) -> bool:
    return any("buffer for kv cache" in line.words for line in load.events.of(Complaint))


def _one_slot(case: Case) -> str:
    fix = set_variables(case, {"OLLAMA_NUM_PARALLEL": "1"})
    return f"Each of {case.slots} slots has a cache, and none speeds up a lone request. {fix}"


def _memory_failure(case: Case) -> tuple[str, Load | None] | None:
    """The evidence of the latest, and the load that it befell."""
    if case.call and case.call.failure:
        if isinstance(case.call.failure, OutOfMemory | Killed):
            return f"Ollama said: {case.call.failure}", case.load
        words = last_words((case.load or case.history).events)
        return (f"The log has: {words}", case.load) if lacks_memory(words) else None
    if not case.call and (case.load or case.history).events.last(KilledForMemory):
        return "The kernel ended the server for lack of memory.", case.load
    own = [f for f in case.failures if f.lacks_memory and f.load in (None, *case.loads)]
    if not own:
        return None
    times = f"Memory ran out {len(own)} times. " * (len(own) > 1)
    return f"{times}The log has: {own[-1].words}", own[-1].load


def _needed(case: Case) -> int:
    call = case.call
    return call.prompt_tokens + call.answer_tokens if call and case.own_prompt else 0


def _enough_context(case: Case) -> int:
    if needed := _needed(case):
        return max(roomy_context(needed, case.trained_context or 2**20), SMALLEST_CONTEXT)
    room = case.room_bytes - GPU_RESERVE * max(len(case.gpus), 1) - case.model_bytes
    # Half of what the cache alone could take, as the compute buffers grow with it.
    fitting = int(room / 2 / case.cache_bytes * case.context * case.slots) // 1024 * 1024
    # The cure mustn't cut the requests that the log shows.
    used = [slot.tokens for load in case.loads for slot in load.events.of(SlotReleased)]
    least = roomy_context(max(used), 2**20) if used and case.is_log_alone else 0
    return max(min(fitting, case.context // 2), least, SMALLEST_CONTEXT)


def _set_context(case: Case, size: int) -> str:
    """Where it is set today, since a request outranks the model and the model the server."""
    asked = case.variable("OLLAMA_CONTEXT_LENGTH")
    if "num_ctx" not in case.options and asked == str(case.context) and case.call:
        return set_variables(case, {"OLLAMA_CONTEXT_LENGTH": str(size)})
    return set_option(case, "num_ctx", size)
