"""When paired rounds may stop, and what they then show. Confirmation and `verify` share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.confirm import statistics
from tuner.core.decision import Speedup


@dataclass(frozen=True)
class StoppingRule:
    max_rounds: float = math.inf  # it stops at the first look from here on
    claimed: float | None = None  # a gain that must be ruled out before the rounds are given up

    def is_met(self, gains: Sequence[float]) -> bool:
        if len(gains) not in statistics.LOOKS:
            return False
        if len(gains) >= min(self.max_rounds, max(statistics.LOOKS)):
            return True
        if not statistics.is_clear(gains):
            return False
        speedup = statistics.speedup_at_last_look(gains)
        return statistics.is_faster(speedup) or self.rules_out_claim(speedup)

    def speedup(self, gains: Sequence[float]) -> Speedup:
        """Rounds that end before the rule is met must have been ended by the clock."""
        if self.is_met(gains):
            return statistics.speedup_at_last_look(gains)
        return statistics.speedup_when_time_is_up(gains)

    def rules_out_claim(self, speedup: Speedup) -> bool:
        return self.claimed is None or (speedup.high or 0) < self.claimed
