"""What optuna-dashboard shows beside the trials."""

import re

from optuna_dashboard import save_note

from tuner.core import config as configs
from tuner.study.result import Result, show_speedup
from tuner.study.study import Study


def write_note(study: Study, result: Result, modelfile: str) -> None:
    winner = study.trial(result.winner.trial)
    changes = configs.describe(configs.changes(winner.config, study.space.baseline))
    save_note(
        study.optuna,
        f"## {result.verdict}: trial {winner.number}, {show_speedup(result.speedup)}\n\n"
        "The best trial in the charts is the fastest single sample, which is partly luck. "
        "The verdict above comes from fresh paired rounds.\n\n"
        f"{_literal(changes or 'your own settings')}\n\n### Modelfile\n\n{_literal(modelfile)}\n",
    )


def _literal(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"
