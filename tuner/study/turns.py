"""A conversation's figures, request by request."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from tuner.core.outcome import Sample, Timing


@dataclass(frozen=True)
class TurnFigures:
    """Medians over the samples."""

    request: int  # its number in the recording
    turn: int | None  # None for a side call
    seconds: float
    first_token_seconds: float
    prompt_tokens: int
    read_tokens: int | None  # that weren't in the cache, where Ollama tells


def turns_of(samples: Sequence[Sample]) -> list[TurnFigures]:
    """Empty unless the workload is a conversation."""
    by_number: dict[int, list[tuple[Timing, float]]] = {}
    for sample in samples:
        for timing, seconds in zip(sample.timings, sample.latencies, strict=True):
            if timing.number:
                by_number.setdefault(timing.number, []).append((timing, seconds))
    return [_figures(by_number[number]) for number in sorted(by_number)]


def _figures(timed: list[tuple[Timing, float]]) -> TurnFigures:
    timings = [timing for timing, _ in timed]
    reads = [timing.read_tokens for timing in timings if timing.read_tokens]
    return TurnFigures(
        request=timings[0].number,
        turn=timings[0].turn or None,
        seconds=median(seconds for _, seconds in timed),
        first_token_seconds=median(timing.first_token_seconds for timing in timings),
        prompt_tokens=timings[0].prompt_tokens,
        read_tokens=round(median(reads)) if reads else None,
    )
