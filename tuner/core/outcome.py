"""What measuring a configuration gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import fmean
from typing import Protocol

from tuner.core.config import Config

TOKENS_PER_MARK = 8


class Status(StrEnum):
    MEASURED = "measured"
    # Timed in full, but not allowed to win under the present limits.
    DRIFTED = "drifted"
    UNGUARDED = "unguarded"
    FAILED_CHECK = "failed-check"
    # Not timed in full.
    TRUNCATED = "truncated"
    IGNORED = "ignored"
    DUPLICATE = "duplicate"
    STOPPED_EARLY = "stopped-early"
    TOO_SLOW = "too-slow"
    TIMED_OUT = "timed-out"
    OUT_OF_MEMORY = "out-of-memory"
    NO_HEADROOM = "no-headroom"
    CRASHED = "crashed"
    UNAVAILABLE = "unavailable"


class TrialFailed(Exception):
    """A configuration didn't do the job. That is a result, and the study goes on."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Timing:
    """One call. The first two times are the client's, the last two the server's."""

    first_token_seconds: float
    total_seconds: float
    prompt_tokens: int
    answer_tokens: int
    server_prompt_seconds: float = 0.0
    server_answer_seconds: float = 0.0
    marks: list[float] = field(default_factory=list)  # when every eighth token arrived

    @property
    def seconds_per_token(self) -> float:
        return (self.total_seconds - self.first_token_seconds) / max(self.answer_tokens - 1, 1)


@dataclass(frozen=True)
class GpuUse:
    """One GPU over a sample, and in `phases` over its load, prompts and answers."""

    uuid: str
    peak_memory_bytes: int | None
    mean_utilisation: float | None
    mean_watts: float | None = None
    throttled: list[str] | None = None  # by power, heat or hardware
    other_processes: int | None = None
    other_memory_bytes: int | None = None
    phases: dict[str, "GpuUse"] = field(default_factory=dict)


@dataclass(frozen=True)
class Fill:
    """A call that filled the context, and what it left free on the fullest GPU."""

    tokens: int
    spare_bytes: int | None


@dataclass(frozen=True)
class Sample:
    """One pass over the workload. Loads are shares of the machine that other programs took."""

    timings: list[Timing]
    answer_tokens: int
    other_cpu_load: float = 0.0
    other_gpu_load: float | None = None
    interference: float = 0.0  # the load that matters, given where the model runs
    gpus: list[GpuUse] = field(default_factory=list)
    fill: Fill | None = None

    @property
    def prompt_seconds(self) -> float:
        return fmean(timing.first_token_seconds for timing in self.timings)

    @property
    def answer_seconds(self) -> float:
        """Scaled to the workload's answer length, so that stopping early gains nothing."""
        return fmean(timing.seconds_per_token for timing in self.timings) * (self.answer_tokens - 1)

    @property
    def seconds(self) -> float:
        return self.prompt_seconds + self.answer_seconds

    @property
    def noisy(self) -> bool:
        # An idle desktop stays under this; one busy program on a small machine doesn't.
        return self.interference > 0.12


def equally_long(samples: Sequence[Sample]) -> list[Sample]:
    """Tokens come slower as an answer grows, so rivals are compared over the same stretch."""
    columns = []
    for timings in zip(*(sample.timings for sample in samples), strict=True):
        marks = min(len(timing.marks) for timing in timings)
        if marks and len({timing.answer_tokens for timing in timings}) > 1:
            tokens = marks * TOKENS_PER_MARK
            timings = tuple(
                replace(t, total_seconds=t.marks[marks - 1], answer_tokens=tokens) for t in timings
            )
        columns.append(timings)
    rows = zip(*columns, strict=True)
    return [replace(sample, timings=list(row)) for sample, row in zip(samples, rows, strict=True)]


@dataclass(frozen=True)
class GpuShare:
    """What the log shows a load to have put on one GPU."""

    id: str
    name: str
    weight_bytes: int
    bytes: int
    free_bytes: int  # before the load
    spare_bytes: int = 0  # expected to stay free when the context is full


@dataclass(frozen=True)
class Memory:
    """Ollama's own figures for the loaded model, and the server's resident size."""

    model_bytes: int | None = None
    gpu_bytes: int | None = None
    resident_bytes: int | None = None
    shares: tuple[GpuShare, ...] = ()


@dataclass(frozen=True)
class Outcome:
    status: Status
    reason: str = ""
    sample: Sample | None = None
    retaken: list[Sample] = field(default_factory=list)
    effective: Config = field(default_factory=dict)
    unverified: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    memory: Memory = Memory()
    load_seconds: float | None = None
    restart_seconds: float | None = None
    gave_up_after: float | None = None  # a call would have taken longer than this
    answer_limit: float | None = None  # estimated tokens a second, at the GPUs' nominal bandwidth

    @property
    def seconds(self) -> float | None:
        return self.sample.seconds if self.sample else None


@dataclass(frozen=True)
class Drift:
    """How far a configuration's next-token probabilities are from the reference's."""

    divergences: list[float]  # one for each position, in the order in which they are taken
    same_top_token: float
    exhausted: bool = False  # no more positions can be had

    @property
    def mean_kl(self) -> float:
        return fmean(self.divergences)


@dataclass(frozen=True)
class Trial:
    number: int
    config: Config
    outcome: Outcome
    searched: bool = True  # False for one that confirmation added, outside the budget

    @property
    def seconds(self) -> float:
        return self.outcome.seconds or math.inf


class Measure(Protocol):
    """All that search and confirmation see of a server, a recording or a simulation."""

    def __call__(
        self,
        config: Config,
        *,
        whole_answer: bool = False,
        give_up_after: float | None = None,
        known: dict[str, int] | None = None,
    ) -> Outcome:
        """Load the configuration afresh and take one sample.

        `give_up_after` is the time past which a call is of no interest. `known` maps the keys
        of effective settings that need no timing to the trials that already ran them.
        """
