"""What measuring a configuration gives."""

from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import Protocol

from tuner.core.config import Config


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

    @property
    def seconds_per_token(self) -> float:
        return (self.total_seconds - self.first_token_seconds) / max(self.answer_tokens - 1, 1)


@dataclass(frozen=True)
class GpuUse:
    uuid: str
    peak_memory_bytes: int | None
    mean_utilisation: float | None


@dataclass(frozen=True)
class Sample:
    """One pass over the workload. Loads are shares of the machine that other programs took."""

    timings: list[Timing]
    answer_tokens: int
    other_cpu_load: float = 0.0
    other_gpu_load: float | None = None
    interference: float = 0.0  # the load that matters, given where the model runs
    gpus: list[GpuUse] = field(default_factory=list)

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


@dataclass(frozen=True)
class Memory:
    """Ollama's own figures for the loaded model, and the server's resident size."""

    model_bytes: int | None = None
    gpu_bytes: int | None = None
    resident_bytes: int | None = None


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
