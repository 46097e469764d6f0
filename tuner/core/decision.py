"""What confirmation concluded."""

from dataclasses import dataclass, field
from enum import StrEnum

from tuner.core.comparison import Comparison
from tuner.core.outcome import Sample


class Verdict(StrEnum):
    FASTER = "faster"
    NO_GAIN = "no-gain"
    UNCONFIRMED = "unconfirmed"
    # Only under --require, where the user's own settings miss a limit.
    WITHIN_LIMITS = "within-limits"  # the winner keeps them all, and isn't shown to be faster
    UNMET = "unmet"  # nothing keeps them all

    @property
    def has_winner(self) -> bool:
        return self in (Verdict.FASTER, Verdict.WITHIN_LIMITS)


class Price(StrEnum):
    """What a faster configuration gives up, so that it is only offered."""

    CONTEXT = "context"
    DRIFT = "drift"


@dataclass(frozen=True)
class Speedup:
    """How many times faster, with a 95% interval where there were paired rounds.

    With a low end and no high one, the ratio is the least that the gain can be.
    """

    ratio: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class OtherModel:
    """One of the user's, which the winner's variables could harm."""

    name: str
    exposed_to: list[str]  # those variables
    was_tried: bool = False  # with them, for a load and a few tokens
    failure: str = ""  # that it doesn't have without them


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    winner: int  # a trial's number
    speedup: Speedup
    note: str = ""
    rounds: list[tuple[Sample, Sample]] = field(default_factory=list)  # baseline, then challenger
    # For each change, the winner against itself without it; None where it can't be left out.
    worth: dict[str, Speedup | None] = field(default_factory=dict)
    modelfile_only: tuple[int, Speedup] | None = None
    # The winner's samples, where the baseline was stopped.
    raced: list[Sample] = field(default_factory=list)
    searched: int = 0  # the trials that the search had by then
    # Estimated: nothing in the space is likely to beat the winner by more than this share.
    gain_left: float | None = None
    answers: Comparison | None = None
    other_models: list[OtherModel] = field(default_factory=list)
    # A price is missing until it was looked into, and has None where it buys nothing.
    offers: dict[str, "Offer | None"] = field(default_factory=dict)


@dataclass(frozen=True)
class Offer:
    limit: float  # the value of the option that accepts the price
    decision: Decision  # which holds once the price is accepted
    longest_call: int = 0  # in tokens, with its whole answer
