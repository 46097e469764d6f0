"""What optuna-dashboard shows of each trial.

It ignores constraints and crowns the best complete trial. So every trial that may not win is
pruned, and completed again if a changed limit admits it.
"""

from dataclasses import replace
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from tuner.core import config as configs
from tuner.core.metrics import Figures
from tuner.core.outcome import Status, Trial
from tuner.study.ledger import Ledger
from tuner.study.schema import PREFIX
from tuner.study.standing import Standing


class Board:
    def __init__(self, ledger: Ledger, standing: Standing) -> None:
        self._ledger, self._standing = ledger, standing
        self._ids: dict[int, int] = {}
        self._shown: dict[int, dict[str, Any]] = {}

    def as_shown(self, trial: Trial, frozen: FrozenTrial) -> Trial:
        """With the status that it was last given."""
        shown = {n: v for n, v in frozen.user_attrs.items() if not n.startswith(PREFIX)}
        self._ids[trial.number] = frozen._trial_id
        self._shown[trial.number] = shown if frozen.state.is_finished() else {}
        if "outcome" not in shown:
            return trial
        return _ruled(trial, Status(shown["outcome"]), shown["reason"])

    def settle(self, *, unfinished_only: bool = False) -> None:
        """Bring each trial's state in line with the evidence and the limits."""
        standing, reopened = self._standing, False
        if unfinished_only and all(self._shown.values()):
            return
        best = standing.admitted()[0]
        for index, trial in enumerate(standing.trials):
            before = self._shown[trial.number]
            if before and unfinished_only:
                continue
            if trial.outcome.sample:
                status, reason = standing.refusal(trial) or (Status.MEASURED, "")
                leads = standing.cost(trial) <= standing.cost(best) or standing.strain(best) > 1
                if leads and not reason and standing.evidence.awaits_guard(trial.config):
                    status, reason = Status.UNGUARDED, "its drift is not measured yet"
                standing.trials[index] = trial = _ruled(trial, status, reason)
            if (shown := self._summary(trial)) != before:
                self._write(trial, shown, before)
                reopened |= bool(before)
        if reopened:
            self._ledger.forget_trials()

    def _summary(self, trial: Trial) -> dict[str, Any]:
        outcome, standing = trial.outcome, self._standing
        sample, model_bytes = outcome.sample, outcome.memory.model_bytes
        figures, drift = sample and Figures.of([sample]), standing.evidence.drift(trial.config)
        return {
            "reason": outcome.reason,
            "changes": configs.describe(configs.changes(trial.config, standing.space.baseline)),
            "prompt seconds": sample and round(sample.prompt_seconds, 4),
            "answer seconds": sample and round(sample.answer_seconds, 4),
            "tokens per second": figures and round(figures.throughput, 2),
            **({"p95 seconds": round(figures.p95, 4)} if figures and figures.p95 else {}),
            "noisy": sample and sample.noisy,
            "drift": drift and round(drift.mean_kl, 5),
            "memory GiB": model_bytes and round(model_bytes / 2**30, 2),
            "outcome": str(outcome.status),
        }

    def _write(self, trial: Trial, shown: dict[str, Any], before: dict[str, Any]) -> None:
        ledger, standing, trial_id = self._ledger, self._standing, self._ids[trial.number]
        self._shown[trial.number] = {}  # until it is whole again
        ledger.reopen(trial_id)
        ledger.note(trial_id, {n: v for n, v in shown.items() if before.get(n, ...) != v})
        measured = trial.outcome.status is Status.MEASURED
        value = standing.objective.flip(standing.cost(trial)) if trial.outcome.sample else None
        ledger.finish(trial_id, TrialState.COMPLETE if measured else TrialState.PRUNED, value)
        self._shown[trial.number] = shown


def _ruled(trial: Trial, status: Status, reason: str) -> Trial:
    return replace(trial, outcome=replace(trial.outcome, status=status, reason=reason))
