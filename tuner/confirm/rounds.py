"""The one loop of paired rounds, for winners, offers and `verify`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tuner.core.decision import USUAL_NOISE, Round
from tuner.core.metrics import Metric
from tuner.core.outcome import Measure, Outcome, Status, TrialFailed, equally_long
from tuner.core.values import Config
from tuner.measure.retries import ATTEMPTS
from tuner.study.comparison import Judgement, judge

MAX_FAILURES = 2  # of one side in a run. With more, one that fails now and then could still win.
_MAY_NOT_RECUR = (*ATTEMPTS, Status.OUT_OF_MEMORY)


class SideFailed(TrialFailed):
    def __init__(self, outcome: Outcome, *, is_baseline: bool) -> None:
        super().__init__(outcome.status, outcome.reason)
        self.is_baseline = is_baseline


class Ledger(Protocol):
    """Where a pair's rounds are kept."""

    def rounds(self) -> list[Round]: ...

    def add(self, played: Round) -> None: ...


@dataclass
class Side:
    measure: Measure
    config: Config
    failures: int = 0


@dataclass
class Pair:
    baseline: Side
    challenger: Side
    number: int  # of the challenger's trial
    order: random.Random
    machine_id: str = ""
    noise: float = USUAL_NOISE
    patience: Callable[[], float | None] = lambda: None  # The baseline is stopped after this long.

    def compare(
        self, ledger: Ledger, metric: Metric, goes_on: Callable[[Judgement], bool]
    ) -> Judgement:
        """Each round is in the ledger before the next begins, so a rerun goes on from there."""
        while goes_on(judgement := judge(ledger.rounds(), metric)):
            # Drawn seeds give workers different answers, and both sides get the same one.
            ledger.add(self._play(seed=self.order.getrandbits(30)))
        return judgement

    def _play(self, seed: int) -> Round:
        sides = self.order.sample([self.baseline, self.challenger], 2)
        outcomes = [self._outcome(side, seed) for side in sides]
        before, after = outcomes if sides[0] is self.baseline else reversed(outcomes)
        assert after.sample
        if not before.sample:
            bound = before.gave_up_after
            return Round(self.number, None, after.sample, bound, self.machine_id, seed, self.noise)
        own, other = equally_long([before.sample, after.sample])
        return Round(self.number, own, other, None, self.machine_id, seed, self.noise)

    def _outcome(self, side: Side, seed: int) -> Outcome:
        is_baseline = side is self.baseline
        limit = self.patience() if is_baseline else None
        while True:
            outcome = side.measure(side.config, whole_answer=True, give_up_after=limit, seed=seed)
            if limit and outcome.status is Status.TOO_SLOW and outcome.gave_up_after:
                return outcome
            if outcome.sample:
                side.failures += outcome.failed_attempts
                if side.failures > MAX_FAILURES and not is_baseline:
                    flaky = Outcome(Status.INTERRUPTED, f"it failed {side.failures} times")
                    raise SideFailed(flaky, is_baseline=False)
                return outcome
            side.failures += max(outcome.failed_attempts, 1)
            if side.failures > MAX_FAILURES or outcome.status not in _MAY_NOT_RECUR:
                raise SideFailed(outcome, is_baseline=is_baseline)
