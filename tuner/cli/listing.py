from typing import TYPE_CHECKING, Any

import click

from tuner.cli.shared import json_option, print_json, storage_option
from tuner.core.errors import TunerError

if TYPE_CHECKING:
    from tuner.study.standings import Standings
    from tuner.study.study import Study


@click.command("list")
@storage_option
@json_option
def command(storage: str, as_json: bool) -> None:
    """List the stored studies, latest first.

    \b
    Example:
      tune list --storage studies.db
    """
    from tuner.report import screen
    from tuner.storage.database import Storage

    rows, listed = [], screen.table("study", "model", "trials>", "verdict", "gain>", "last run")
    opened = Storage(storage)
    with opened.opened(may_be_missing=True):
        for name in opened.names():
            try:
                study = opened.get_any(name)
            except TunerError as error:
                click.echo(f"Warning: {error}", err=True)
                continue
            rows.append(row := {"study": name, **_summary(study)})
            row["updated"] = study.updated.isoformat()
            gain, when = f"{row['ratio']:.2f}×", f"{study.updated.astimezone():%Y-%m-%d}"
            listed.add_row(name, row["model"], str(row["trials"]), row["verdict"], gain, when)
    if as_json:
        print_json({"studies": rows})
    else:
        screen.show([listed if rows else f"There are no studies in {opened}."])


def _summary(study: "Study | Standings") -> dict[str, Any]:
    from tuner.study.model_choice import choice_of
    from tuner.study.standings import Standings
    from tuner.study.verdict import decision_of

    if isinstance(study, Standings):
        choice = choice_of(study)
        kind, model, trials = "models", choice.best, len(choice.models)
        verdict, ratio = choice.verdict, choice.speedup.ratio
    else:
        decision = decision_of(study)
        kind, model, trials = "settings", study.record.model, study.searched
        verdict, ratio = decision.verdict, decision.speedup.ratio
    return {"compares": kind, "model": model, "trials": trials, "verdict": verdict, "ratio": ratio}
