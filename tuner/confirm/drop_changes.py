"""Whether one change of the winner adds enough to keep its line in the Modelfile."""

import math
from dataclasses import dataclass, field
from statistics import fmean, variance

from tuner.knobs import knob

MIN_ROUNDS, MAX_ROUNDS = 2, 5
WORTH_A_LINE = 0.015
MAY_MATTER = 0.05
PLAIN_ERRORS = 4  # a gain that the search shows so plainly needs no rounds
USUAL_SPREAD = 0.06  # of a pair's log ratio


@dataclass
class ChangeEvidence:
    """A few rounds alone often miss a real gain of 5%, so the search's evidence counts too."""

    knob: str
    from_search: tuple[float, float]  # the log ratio, and its standard deviation
    gains: list[float] = field(default_factory=list)

    @property
    def is_worth_keeping(self) -> bool:
        if self.gains and fmean(self.gains) <= 0:
            return False
        margin, error = self._margin()
        # The winner was timed with this change, and perhaps never without it.
        return margin > 0 or (not self.gains and margin + error > MAY_MATTER)

    @property
    def is_settled(self) -> bool:
        margin, error = self._margin()
        if not self.gains and margin > PLAIN_ERRORS * error:
            return True
        contradicted = margin > 0 and not self.is_worth_keeping
        clear = len(self.gains) >= MIN_ROUNDS and abs(margin) > 1.5 * error and not contradicted
        return clear or len(self.gains) >= MAX_ROUNDS

    def _margin(self) -> tuple[float, float]:
        """By how much the gain is above what it must show, and the error of that."""
        expected, error = self.from_search
        count = len(self.gains)
        # A few rounds can agree by chance, so their spread is pooled with the usual one.
        squares = 2 * USUAL_SPREAD**2 + ((count - 1) * variance(self.gains) if count > 1 else 0)
        weight_of_a_round = (2 + max(count - 1, 0)) / squares
        weight = 1 / error**2 + count * weight_of_a_round
        mean = (expected / error**2 + sum(self.gains) * weight_of_a_round) / weight
        error = 1 / math.sqrt(weight)
        return mean - WORTH_A_LINE - (2 * error if knob(self.knob).costly_to_keep else 0), error
