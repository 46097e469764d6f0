"""`--require`: a bound that the winner must keep."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.metrics import MEMORY, METRICS, THROUGHPUT, Metric
from tuner.core.outcome import Sample

_FORM = re.compile(r"([a-z][a-z0-9_-]*?) *([<>])=? *([0-9]{1,15}(?:\.[0-9]{1,9})?) *([a-z/]*)")
_TIMES = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600}
_UNITS: dict[str, dict[str, float]] = {
    MEMORY.name: {"mb": 1e6, "mib": 2**20, "gb": 1e9, "gib": 2**30, "tb": 1e12, "tib": 2**40},
    THROUGHPUT.name: dict.fromkeys(("", "tokens/s", "tok/s", "t/s", "/s", "tps"), 1),
}
_EXAMPLES = {MEMORY.name: "memory<=20GiB", THROUGHPUT.name: "throughput>=50"}


@dataclass(frozen=True)
class Requirement:
    name: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (match := _FORM.fullmatch(text.strip().lower())):
            raise BadInput(
                f'--require takes a limit such as "p95<=8s" or "memory<=20GiB", not {text!r}. '
                "Put it in quotes, or the shell takes < and > for itself."
            )
        name, sign, number, unit = match[1].replace("_", "-"), *match.groups()[1:]
        if name not in METRICS:
            raise BadInput(
                f"--require knows no {name}.{did_you_mean(name, METRICS)} "
                f"It knows {', '.join(METRICS)}."
            )
        bound = float(number) * _UNITS.get(name, _TIMES).get(unit, 0)
        if not bound or (sign == ">") != METRICS[name].rising:
            example = _EXAMPLES.get(name, f"{name}<=8s")
            raise BadInput(f'--require {text!r} is no limit on {name}. Write it like "{example}".')
        return cls(name, bound)

    def __str__(self) -> str:
        return f"{self.name} {'>=' if self.metric.rising else '<='} {self.show(self.bound)}"

    @property
    def metric(self) -> Metric:
        return METRICS[self.name]

    def constraint_ratio(self, cost: float) -> float:
        """Above 1 where the bound is broken."""
        return cost / self.metric.flip(self.bound)

    def is_kept(self, cost: float) -> bool:
        return self.constraint_ratio(cost) <= 1

    def violation(self, cost: float) -> str:
        """Of a cost that breaks the bound, in words."""
        return f"{self.show(self.metric.flip(cost))} misses {self}"

    def show(self, figure: float) -> str:
        """A bound that is no round number of bytes was given in binary units."""
        if self.metric is not MEMORY or not round(self.bound) % 10**5:
            return self.metric.show(figure)
        unit, size = ("GiB", 2**30) if self.bound >= 2**30 else ("MiB", 2**20)
        return f"{figure / size:.4g} {unit}"


def violations(requirements: Sequence[Requirement], samples: Sequence[Sample]) -> str:
    """In words, or nothing where all bounds are kept."""
    costs = {requirement: requirement.metric.cost(samples) for requirement in requirements}
    return "; ".join(r.violation(cost) for r, cost in costs.items() if not r.is_kept(cost))


def requests_needed(requirements: Sequence[Requirement]) -> int:
    """In one sample."""
    return max((r.metric.min_requests for r in requirements), default=1)
