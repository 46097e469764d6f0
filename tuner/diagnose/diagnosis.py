"""From a case to its findings, in the order of what they cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tuner.diagnose import gpus, memory, repeated_work, settings, waiting
from tuner.diagnose.case import Case, Finding

Rule = Callable[[Case], Iterator[Finding]]

# These need a loaded model and no call. Among equals, a cause comes before its effect.
CHEAP_RULES: Sequence[Rule] = (
    gpus.gpu_unused,
    settings.too_many_threads,
    memory.context_oversized,
    gpus.gpu_shared,
    memory.cpu_spill,
    gpus.needless_split,
    settings.unknown_variable,
    settings.variable_not_applied,
    settings.setting_ignored,
)
RULES: Sequence[Rule] = (
    memory.prompt_truncated,
    memory.out_of_memory,
    waiting.slow_load,
    repeated_work.repeated_work,
    *CHEAP_RULES,
    gpus.throttled,
    waiting.reloading,
    waiting.queued,
    waiting.long_answer,
    gpus.gpus_take_turns,
    waiting.at_hardware_limit,
)
# They cost the answer itself, which no number of seconds outweighs.
_GRAVEST = ("prompt-truncated", "out-of-memory")
SMALL_BATCH = 32


def findings_of(case: Case, rules: Sequence[Rule] = RULES) -> list[Finding]:
    found = [finding for rule in rules for finding in rule(case)]
    if any(finding.fault and finding.seconds == case.lost_seconds for finding in found):
        found = [finding for finding in found if finding.cause != "at-hardware-limit"]
    return sorted(found, key=lambda f: (f.cause not in _GRAVEST, not f.fault, -(f.seconds or 0)))


@dataclass(frozen=True)
class Diagnosis:
    subject: str  # the server or the log
    case: Case
    findings: list[Finding]
    unseen: list[str]
    command: str  # the study that would follow, if it is worth running

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]

    @property
    def healthy(self) -> bool:
        return not self.faults and not (self.case.call and self.case.call.failure)

    @property
    def worth_trying(self) -> list[str]:
        """No faults, but settings that have made a large difference to some users."""
        effective, hints = self.case.effective, []
        if self.case.gpu_share and effective.get("kv_cache_type", "f16") != "f16":
            hints.append("an f16 cache, as a quantized one is several times slower on some models")
        if self.case.gpu_share and effective.get("flash_attention") is False:
            hints.append("flash attention, which is off")
        batch = effective.get("num_batch") or self.case.options.get("num_batch")
        if isinstance(batch, int) and 0 < batch < SMALL_BATCH:
            hints.append(f"a larger num_batch than {batch}, which is slow to read a prompt")
        return hints

    def seconds(self) -> dict[str, float | None]:
        parts = ("queue", "load", "prompt", "answer", "thinking")
        if call := self.case.call:
            return {part: _rounded(getattr(call, part)) for part in parts}
        return dict.fromkeys(parts) | {"load": self.case.load.seconds if self.case.load else None}

    def as_json(self) -> dict[str, Any]:
        case, call = self.case, self.case.call
        return {
            "subject": self.subject,
            "model": case.model or None,
            "healthy": self.healthy,
            "turn": (call and call.turn) or None,
            "seconds": self.seconds(),
            "estimated": sorted(call.estimated) if call else [],
            "unfinished": (call and call.unfinished) or None,
            "error": str(call.failure) if call and call.failure else None,
            "tokens": call
            and {
                "prompt": call.prompt_tokens,
                "prompt_read": call.tokens_read,
                "prompt_new": call.new_tokens,
                "answer": call.answer_tokens - call.thinking_tokens,
                "thinking": call.thinking_tokens,
            },
            "estimated_limit_seconds": case.limit
            and {p: _rounded(getattr(case.limit, p) or None) for p in ("prompt", "answer")},
            "findings": [asdict(f) | {"seconds": _rounded(f.seconds)} for f in self.findings],
            "worth_trying": self.worth_trying,
            "unseen": self.unseen,
            "command": self.command or None,
        }


def unseen(case: Case) -> list[str]:
    """What a clean bill of health doesn't cover."""
    gaps = []
    if not case.call:
        gaps.append("how a call's wait divides, and the server's processors: a log shows neither")
    if case.call and not case.history.events:
        gaps.append(
            "the server's log, and so its layers, threads, cache type and earlier requests; "
            "save it and give it to --log"
        )
    elif not case.load:
        gaps.append("a load of the model: the log has none since the server last started")
    elif case.history.gpus is None:
        gaps.append("the log's start, which has the server's settings and GPUs")
    if any(map(repeated_work.is_unknown, case.breaks)):
        gaps.append("what the requests between two turns cost, as they couldn't be replayed")
    if case.variables is None:
        gaps.append("the server's environment, where a misspelt variable would show")
    if case.call and case.affinity is None and case.quota is None:
        gaps.append("the server's processors and CPU quota")
    if not case.cards and (case.gpu_share or case.gpus):
        gaps.append("the GPUs' load, temperature and other users")
    elif not case.cards and not case.gpu_share:
        which = "a GPU" if case.cards is None else "a GPU that isn't NVIDIA's"
        gaps.append(
            f"whether its machine has {which}: the model runs on the CPU" * (case.gpu_share == 0)
        )
    if case.call and case.call.work and not case.limit:
        gaps.append("the hardware's limit, which has no estimate for this model and machine")
    return [gap for gap in gaps if gap]


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)
