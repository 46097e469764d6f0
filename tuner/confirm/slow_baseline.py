"""Confirming against a baseline that is too slow to wait for.

It is stopped in each round once it has taken many times as long as the winner. What it would have
taken is more than that, so the rounds prove a least gain, and say nothing of the most.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tuner.confirm import statistics
from tuner.confirm.rounds import Rounds
from tuner.confirm.stopping import StoppingRule
from tuner.core.deadline import OutOfTime
from tuner.core.decision import Speedup
from tuner.core.outcome import Sample
from tuner.core.values import Config
from tuner.study.costs import Costs

USUAL_BOUND, MIN_BOUND = 10, 3  # times the winner's time
MIN_PATIENCE = 30  # seconds
_LARGEST_SHARE = 0.75  # of the baseline's call, so that it is indeed stopped
_PLANNED_ROUNDS = min(statistics.LOOKS) + 1  # as a round can run over
_RULE = StoppingRule()


def bounded_seconds(costs: Costs) -> float:
    """What such a confirmation usually takes."""
    shares = costs.leader_share, min(USUAL_BOUND * costs.leader_share, 1)
    return _PLANNED_ROUNDS * sum(map(costs.whole_sample_at, shares))


def patience_for(quick_seconds: float) -> float:
    """How long a call of the baseline is waited for, where another setting takes only so long."""
    return max(USUAL_BOUND * quick_seconds, MIN_PATIENCE)


def bound_for(costs: Costs, seconds_left: float) -> float | None:
    """After how long a call of the baseline is stopped. None where whole rounds are the way."""
    if not (costs.is_baseline_far_slower or costs.is_baseline_cut_off):
        return None
    call = costs.baseline_call
    room = seconds_left / _PLANNED_ROUNDS - costs.whole_sample_at(costs.leader_share)
    affordable = (room - costs.whole_sample_at(0)) / costs.confirming_calls
    bound = min(affordable, patience_for(costs.leader_share * call))
    if bound >= call and not costs.is_baseline_cut_off:
        return None
    return max(min(bound, _LARGEST_SHARE * call), MIN_BOUND * costs.leader_share * call)


@dataclass
class Race:
    bound: float
    gains: list[float] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)  # the winner's

    def run(
        self, rounds: Rounds, pair: tuple[Config, Config], begin_round: Callable[[int], bool]
    ) -> None:
        with suppress(OutOfTime):
            while not _RULE.is_met(self.gains) and begin_round(len(self.gains)):
                at_least, sample = rounds.race(*pair, self.bound)
                self.gains.append(math.log(at_least / sample.seconds))
                self.samples.append(sample)
        if not self.gains:
            raise OutOfTime

    @property
    def speedup(self) -> Speedup:
        return replace(_RULE.speedup(self.gains), high=None)

    @property
    def is_won(self) -> bool:
        mostly_noisy = 2 * sum(sample.noisy for sample in self.samples) > len(self.samples)
        return statistics.is_faster(self.speedup) and not mostly_noisy
