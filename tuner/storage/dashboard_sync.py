"""What optuna-dashboard shows of each trial. It follows the study, and nothing is read back.

The dashboard ignores constraints and crowns the best complete trial. So every trial that may not
win is pruned, and completed again if new evidence or a changed limit admits it.
"""

from collections.abc import Mapping
from typing import Any

from optuna.trial import TrialState

from tuner.core.metrics import Figures
from tuner.core.outcome import Trial
from tuner.knobs import config as configs
from tuner.storage.optuna_adapter import OptunaAdapter, shown_attributes
from tuner.study.study import Study


def show_all_trials(adapter: OptunaAdapter, study: Study) -> None:
    rows = {row.number: row for row in adapter.trials()}
    for trial in study.trials:
        row = rows[trial.number]
        shown = shown_attributes(row.user_attrs)
        if row.state is not _state(study, trial) or shown != _summary(study, trial):
            show_trial(adapter, study, trial, shown)


def show_trial(
    adapter: OptunaAdapter, study: Study, trial: Trial, before: Mapping[str, Any] | None = None
) -> None:
    summary = _summary(study, trial)
    changed = {name: new for name, new in summary.items() if (before or {}).get(name, ...) != new}
    values = [study.objective.flip(study.cost(trial))] if trial.outcome.sample else []
    adapter.show(trial.number, changed, values, _state(study, trial))


def _state(study: Study, trial: Trial) -> TrialState:
    return TrialState.PRUNED if study.ruling(trial).is_refusal else TrialState.COMPLETE


def _summary(study: Study, trial: Trial) -> dict[str, Any]:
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
