"""For other programs: one trial as JSON, and all trials as CSV."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict

from tuner.core.cells import cell
from tuner.core.metrics import Figures
from tuner.core.outcome import Trial
from tuner.export.handover import EVERY_MODEL, Handover
from tuner.knobs import config as configs
from tuner.study.study import Study
from tuner.study.verdict import decision_of

CSV_HOW = "There is nothing to install. `tune export --trial N` exports any measured row."


def json_object(handover: Handover) -> str:
    study, trial, name = handover.study, handover.trial, handover.model_name
    decision = decision_of(study)
    won = handover.is_winner
    found = {
        "study": study.name,
        "model": study.record.model,
        "trial": trial.number,
        "claim": handover.claim,
        "verdict": decision.verdict if won else None,
        "speedup": asdict(decision.speedup) if won else None,
        "config": configs.nested(trial.config),
        "parameters": handover.parameters,
        "variables": handover.variables,
        "ollama_version": study.record.ollama_version,
        "machine": asdict(study.record.machine),
        "install": f"Create {name} with `tune apply`, and restart the server with `variables`. "
        + EVERY_MODEL,
        "undo": f"Run `ollama rm {name}`, and restart the server with your own settings.",
    }
    return json.dumps(found, indent=2) + "\n"


def csv_table(study: Study, trials: Sequence[Trial]) -> str:
    winner, rows = decision_of(study).winner, []
    for trial in trials:
        outcome, sample = trial.outcome, trial.outcome.sample
        drift = study.evidence.drift(trial.config) if sample else None
        figures = sample and Figures.of([sample])
        row = {
            "trial": trial.number,
            "winner": trial.number == winner,
            "outcome": study.ruling(trial).status,
            "seconds": sample and round(sample.seconds, 5),
            "prompt_seconds": sample and round(sample.prompt_seconds, 5),
            "answer_seconds": sample and round(sample.answer_seconds, 5),
            "tokens_per_second": figures and round(figures.throughput, 3),
            "p95_seconds": figures and figures.p95 and round(figures.p95, 5),
            "drift": drift and round(drift.mean_kl, 6),
            "model_bytes": outcome.memory.model_bytes,
            "gpu_bytes": outcome.memory.gpu_bytes,
            "noisy": sample and sample.noisy,
            **{name: trial.config.get(name) for name in study.space.baseline},
            "reason": study.ruling(trial).reason,
        }
        rows.append({name: cell(value) for name, value in row.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
