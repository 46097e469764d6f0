"""The note that names a study's winner in optuna-dashboard."""

import re
from collections.abc import Mapping
from dataclasses import replace

from optuna_dashboard import save_note

from tuner.core.values import Value
from tuner.report import words
from tuner.report.choice import headline
from tuner.storage.comparisons import ComparisonLog
from tuner.storage.repository import Repository
from tuner.study.model_choice import choice_of
from tuner.study.result import Result


def write_note(
    repository: Repository,
    result: Result,
    parameters: Mapping[str, Value],
    variables: Mapping[str, str],
) -> None:
    """Every account can read a dashboard, so the note has only what was tuned."""
    study = repository.study
    number = result.winner.trial
    title = words.headline(replace(result, model="the model"))
    if result.verdict.has_winner:
        title = f"Confirmed winner: trial {number}, {words.gain(result)}"
    changes = words.changes_of(study, study.trial(number)) or "your own settings"
    note = (
        f"## {title}\n\n"
        "The best trial in the charts is the best single sample, which is partly luck. "
        "Only fresh paired rounds confirm a winner. A pruned trial's `reason` says why it "
        f"may not win.\n\n{_literal(changes)}\n\n`tune export` prints the whole Modelfile.\n"
    )
    for heading, lines in {
        "Tuned lines": [f"PARAMETER {name} {value}\n" for name, value in parameters.items()],
        "Server variables": [f"{name}={value}\n" for name, value in variables.items()],
    }.items():
        if lines:
            note += f"\n### {heading}\n\n{_literal(''.join(lines))}\n"
    repository.persist(lambda: save_note(repository.adapter.optuna, note))


def write_comparison_note(log: ComparisonLog) -> None:
    standings = log.standings
    note = (
        f"{_literal(headline(standings, choice_of(standings)))}\n\nEach trial is a model, and its "
        "attributes name it. A pruned one was not asked to the end. `tune show` has the rest.\n"
    )
    log.persist(lambda: save_note(log.adapter.optuna, note))


def _literal(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"
