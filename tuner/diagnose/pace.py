"""How an answer's speed compares with what the hardware allows. The limit is an estimate."""

from collections.abc import Iterator
from dataclasses import dataclass

from tuner.diagnose.case import Case, Finding
from tuner.diagnose.fixes import set_variables
from tuner.estimate.cards import identify

# Times the limit. Nine in ten estimates for GPUs are within 30%, but a log gives less to go by.
NEAR, FAR = 2.5, 6
FEWEST_TOKENS = 4
PAUSE_SECONDS = 1.0  # a machine can stall for so long with nothing wrong
LAYER_SECONDS = 1e-4  # what a GPU spends on each layer besides reading it
CACHE_COST = 3  # attention reads a byte of cache about this much more slowly than one of weights
SHARED_WEIGHTS = 0.1  # of a mixture of experts, which every token reads
SLOWEST_GB_S = 2  # any machine reads its memory faster than this
_GPU_CHECKS = (
    "Look for another program on the GPU, a power limit or heat (`nvidia-smi -q`), and for GPU "
    "memory that has moved to main memory."
)


@dataclass(frozen=True)
class Pace:
    token_seconds: float
    least_seconds: float
    is_of_this_hardware: bool = True  # else the limit is the slowest machine's

    @property
    def slowness(self) -> float:
        return self.token_seconds / self.least_seconds

    @property
    def in_words(self) -> str:
        whose = "this hardware" if self.is_of_this_hardware else "even a slow machine"
        return (
            f"Answers come at {_rate(self.token_seconds)} tokens/s, and {whose} allows an "
            f"estimated {_rate(self.least_seconds)}."
        )


def slow_answer(case: Case) -> Iterator[Finding]:
    if not (pace := pace_of(case)) or pace.slowness < FAR:
        return
    if case.gpu_share:
        fix = _GPU_CHECKS
    else:
        fix = "Look for other busy programs, for swapping, and for a CPU limit below num_thread."
    yield Finding("slow-answer", pace.in_words, fix, case.lost_seconds)


def slow_prompt(case: Case) -> Iterator[Finding]:
    """Needs no estimate: a GPU reads a batch many times as fast as it writes."""
    load = case.load if case.is_log_alone and case.is_whole_on_gpu else None
    if not (load and load.token_seconds and load.prompt_token_seconds):
        return
    if load.prompt_token_seconds > load.token_seconds:
        cache = case.effective.get("kv_cache_type", "f16")
        fix = _GPU_CHECKS
        if cache != "f16":
            fix = f"A GPU may leave a {cache} cache to the CPU. "
            fix += set_variables(case, {"OLLAMA_KV_CACHE_TYPE": "f16"})
        yield Finding(
            "slow-prompt",
            f"Long prompts are read at {_rate(load.prompt_token_seconds)} tokens/s, though a GPU "
            f"reads faster than it answers, and this one answers at {_rate(load.token_seconds)}.",
            fix,
        )


def pace_of(case: Case) -> Pace | None:
    call, limit = case.call, case.limit
    if not call:
        return _logged_pace(case)
    if call.answer is None or call.answer_tokens < FEWEST_TOKENS or not (limit and limit.answer):
        return None
    tokens = call.answer_tokens - 1
    seconds = max(call.answer + call.thinking, 1e-6)
    if NEAR * limit.answer < seconds < PAUSE_SECONDS:
        return None
    return Pace(seconds / tokens, limit.answer / tokens)


def _logged_pace(case: Case) -> Pace | None:
    load = case.load
    if not (load and load.token_seconds and case.model_bytes):
        return None
    read = case.model_bytes * min(load.active_share + SHARED_WEIGHTS, 1)
    read += CACHE_COST * case.cache_bytes * load.context_used
    used = load.devices(case.gpus) if case.is_whole_on_gpu else []
    speeds = [identify(gpu.name, gpu.total_bytes).bandwidth or 0 for gpu in used]
    if not speeds or not all(speeds):
        return Pace(load.token_seconds, read / (SLOWEST_GB_S * 1e9), is_of_this_hardware=False)
    layers = load.layers[1] if load.layers else 0
    return Pace(load.token_seconds, read / (min(speeds) * 1e9) + layers * LAYER_SECONDS)


def _rate(seconds: float) -> str:
    return f"{1 / seconds:.0f}" if seconds < 0.1 else f"{1 / seconds:.2g}"
