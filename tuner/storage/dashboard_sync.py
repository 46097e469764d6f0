"""What optuna-dashboard shows of each trial. It follows the study, and nothing is read back.

The dashboard ignores constraints and crowns the best complete trial. So every trial that may not
win is pruned, and completed again if new evidence or a changed limit admits it.
"""

from typing import Any

from tuner.core.metrics import Figures
from tuner.core.outcome import Trial
from tuner.knobs import config as configs
from tuner.storage.optuna_adapter import OptunaAdapter
from tuner.study.study import Study


class DashboardSync:
    def __init__(self, adapter: OptunaAdapter, study: Study) -> None:
        self._adapter = adapter
        self._study = study
        self._shown: dict[int, dict[str, Any]] = {}  # only so that nothing is written twice

    def forget(self) -> None:
        """After another worker has written."""
        self._adapter.forget_trials()
        self._shown = {}

    def show_new_trials(self) -> None:
        self._show([trial for trial in self._study.trials if trial.number not in self._shown])

    def show_all_trials(self) -> None:
        self._show(self._study.trials)

    def _show(self, trials: list[Trial]) -> None:
        if any(trial.number not in self._shown for trial in trials):
            self._shown |= self._adapter.shown(except_for=self._shown)
        rewritten = False
        for trial in trials:
            summary = self._summary(trial)
            if summary != (before := self._shown.get(trial.number, {})):
                self._write(trial, summary, before)
                rewritten |= bool(before)
        if rewritten:
            self._adapter.forget_trials()

    def _summary(self, trial: Trial) -> dict[str, Any]:
        study = self._study
        sample = trial.outcome.sample
        model_bytes = trial.outcome.memory.model_bytes
        figures = sample and Figures.of([sample])
        drift = study.evidence.drift(trial.config)
        ruling = study.ruling(trial)
        return {
            "reason": ruling.reason,
            "changes": configs.describe(configs.changes(trial.config, study.space.baseline)),
            "prompt seconds": sample and round(sample.prompt_seconds, 4),
            "answer seconds": sample and round(sample.answer_seconds, 4),
            "tokens per second": figures and round(figures.throughput, 2),
            **({"p95 seconds": round(figures.p95, 4)} if figures and figures.p95 else {}),
            **({"estimated from": "a probe"} if sample and sample.probed else {}),
            **({"cut off": "it takes longer"} if sample and sample.cut_off else {}),
            "noisy": sample and sample.noisy,
            "drift": drift and round(drift.mean_kl, 5),
            "memory GiB": model_bytes and round(model_bytes / 2**30, 2),
            "outcome": str(ruling.status),
        }

    def _write(self, trial: Trial, summary: dict[str, Any], before: dict[str, Any]) -> None:
        study = self._study
        changed = {name: shown for name, shown in summary.items() if before.get(name, ...) != shown}
        value = study.objective.flip(study.cost(trial)) if trial.outcome.sample else None
        self._shown.pop(trial.number, None)  # until it is whole again
        self._adapter.show(trial.number, changed, value, pruned=study.ruling(trial).is_refusal)
        self._shown[trial.number] = summary
