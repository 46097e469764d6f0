"""The figures that samples give. A study improves one, and may have to keep others in bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, geometric_mean

from tuner.core.outcome import Sample
from tuner.core.units import show_bytes, show_seconds


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    of: Callable[[Sequence[Sample]], float]
    show: Callable[[float], str] = show_seconds
    gain_words: str = "as fast"  # after "1.4×"
    min_requests: int = 1  # for the figure to mean something
    rising: bool = False  # more is better
    timed: bool = True  # it depends on the machine's pace

    def cost(self, samples: Sequence[Sample]) -> float:
        """Lower is better."""
        return self.flip(self.of(samples))

    def flip(self, number: float) -> float:
        """From a figure to its cost, and back."""
        return 1 / number if self.rising else number


def requests_in(samples: Sequence[Sample]) -> int:
    return sum(len(sample.timings) for sample in samples)


def _mean(figure: Callable[[Sample], float], samples: Sequence[Sample]) -> float:
    return geometric_mean(map(figure, samples))


def _percentile(share: float, samples: Sequence[Sample]) -> float:
    """The first latency past that share of the requests, so it errs on the slow side."""
    weighted = sorted(pair for s in samples for pair in zip(s.latencies, s.weights, strict=True))
    left = (share + 1e-9) * sum(weight for _, weight in weighted)
    for seconds, weight in weighted:
        if (left := left - weight) < 0:
            return seconds
    return weighted[-1][0]


LATENCY = Metric("latency", "seconds per call", partial(_mean, lambda sample: sample.seconds))
FIRST_TOKEN = Metric(
    "first-token",
    "seconds to the first token",
    partial(_mean, lambda sample: sample.prompt_seconds),
    gain_words="as fast to its first token",
)
THROUGHPUT = Metric(
    "throughput",
    "answer tokens per second",
    partial(_mean, lambda sample: sample.throughput),
    lambda rate: f"{rate:.{1 if rate < 100 else 0}f} tokens/s",
    gain_words="as fast in tokens a second",
    rising=True,
)
MEMORY = Metric(
    "memory",
    "bytes of memory",
    lambda samples: max(fmean(sample.memory_bytes or 0 for sample in samples), 1),
    show_bytes,
    gain_words="as lean in memory",
    timed=False,
)
OBJECTIVES = {metric.name: metric for metric in (LATENCY, FIRST_TOKEN, THROUGHPUT, MEMORY)}
METRICS = OBJECTIVES | {
    f"p{percent}": Metric(
        f"p{percent}",
        "seconds",
        partial(_percentile, percent / 100),
        min_requests=max(math.ceil(100 / (100 - percent)), 10),
    )
    for percent in (50, 90, 95, 99)
}


@dataclass(frozen=True)
class Figures:
    """A percentile is None where too few requests were timed for it."""

    requests: int
    latency: float
    first_token: float
    throughput: float
    memory_bytes: int | None
    p50: float | None
    p90: float | None
    p95: float | None
    p99: float | None

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Figures":
        count = requests_in(samples)
        percentiles = (
            metric.of(samples) if count >= metric.min_requests else None
            for name, metric in METRICS.items()
            if name not in OBJECTIVES
        )
        times = LATENCY.of(samples), FIRST_TOKEN.of(samples), THROUGHPUT.of(samples)
        memory = round(MEMORY.of(samples)) if samples[0].memory_bytes else None
        return cls(count, *times, memory, *percentiles)
