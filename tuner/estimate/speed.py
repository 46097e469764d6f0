"""How long a call takes. An answer waits for memory, and a prompt mostly for arithmetic."""

from dataclasses import dataclass
from functools import cache

from tuner.estimate import tables
from tuner.estimate.hosts import MAIN_MEMORY_GB_S, Host
from tuner.estimate.placement import Placement
from tuner.estimate.work import CPU, Work, bytes_read, exchange_seconds, prompt_work, token_work

__all__ = ["Host", "Speed", "Spread", "answer_limit", "cpu_token_seconds", "speed", "spread"]

# Assumed, not fitted.
_EXCHANGE_SECONDS = 30e-6  # for each layer and further card, where all work on it together
_USUAL_CPU_COST, _USUAL_LAYER_SECONDS = 1.5, 107e-6


@dataclass(frozen=True)
class Speed:
    prompt_seconds: float
    token_seconds: float
    spill_seconds: float  # the part of a token's time that the CPU takes

    def call_seconds(self, answer_tokens: int) -> float:
        return self.prompt_seconds + self.token_seconds * max(answer_tokens - 1, 0)


@dataclass(frozen=True)
class Spread:
    """Published speeds over estimated ones, on hardware that the fit hadn't seen."""

    kind: str
    figures: int
    median_error: float
    low: float  # eight in ten lie between these two
    high: float


def speed(
    placement: Placement, prompt_tokens: int, answer_tokens: int, host: Host | None = None
) -> Speed | None:
    """None where a card's bandwidth or arithmetic is unknown."""
    if not all(share.card.bandwidth and share.card.tflops for share in placement.shares):
        return None
    host = host or Host()
    work = token_work(placement, prompt_tokens + answer_tokens / 2, host)
    token = seconds(work, prices("answer"))
    if placement.parallel:
        token += _EXCHANGE_SECONDS * placement.shape.layers * (len(placement.shares) - 1)
    prompt = seconds(prompt_work(placement, max(prompt_tokens, 1), host), prices("prompt"))
    on_cpu = seconds({key: work[key] for key in work if key[0] == CPU}, prices("answer"))
    return Speed(prompt + exchange_seconds(placement, prompt_tokens), token, on_cpu)


def seconds(work: Work, price_of: Work) -> float:
    return sum(amount * price_of[key] for key, amount in work.items() if amount)


@cache
def prices(phase: str) -> Work:
    """The seconds that a unit of each amount takes, for the "answer" or the "prompt"."""
    return {
        (device, row["amount"]): float(price)
        for row in tables.rows("prices")
        for device, price in row.items()
        if row["phase"] == phase and device not in ("phase", "amount")
    }


def kinds(placement: Placement) -> list[str]:
    """What sort of run this is, most exact first."""
    machine = placement.shares[0].card.make if placement.whole else "spill"
    machine = machine if placement.shares else CPU
    return [f"{machine} experts"] * bool(placement.shape.experts) + [machine, "all"]


def spread(placement: Placement, phase: str) -> Spread:
    """For the most exact sort of run that has enough published figures."""
    return next(filter(None, (_spreads().get((phase, kind)) for kind in kinds(placement))))


def cpu_token_seconds(weight_bytes: int, layers: int) -> float:
    """On a usual desktop, if each token reads all the weights."""
    reading = _USUAL_CPU_COST * weight_bytes / (MAIN_MEMORY_GB_S * 1e9)
    return reading + _USUAL_LAYER_SECONDS * layers


def answer_limit(placement: Placement, context: float) -> float | None:
    """Tokens a second at nominal bandwidth, which only speculation can beat. None on a spill."""
    if not placement.whole or not all(share.card.bandwidth for share in placement.shares):
        return None
    read = bytes_read(placement, context)
    return 1e9 / sum(size / (card.bandwidth or 0) for card, size in read.items())


@cache
def _spreads() -> dict[tuple[str, str], Spread]:
    return {
        (row["phase"], row["kind"]): Spread(
            row["kind"], int(row["figures"]), *(float(row[n]) for n in ("median", "low", "high"))
        )
        for row in tables.rows("errors")
    }
