import click

from tuner.cli.shared import json_option, print_json, storage_option
from tuner.core.errors import TunerError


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
    from tuner.study.verdict import decision_of

    rows, listed = [], screen.table("study", "model", "trials>", "verdict", "gain>", "last run")
    opened = Storage(storage)
    with opened.opened(may_be_missing=True):
        for name in opened.names():
            try:
                study = opened.repository(name).study
            except TunerError as error:
                click.echo(f"Warning: {error}", err=True)
                continue
            decision, model = decision_of(study), study.record.model
            rows.append(
                {
                    "study": name,
                    "model": model,
                    "trials": study.searched,
                    "verdict": decision.verdict,
                    "ratio": decision.speedup.ratio,
                    "updated": study.updated.isoformat(),
                }
            )
            gain, when = f"{decision.speedup.ratio:.2f}×", f"{study.updated.astimezone():%Y-%m-%d}"
            listed.add_row(name, model, str(study.searched), decision.verdict, gain, when)
    if as_json:
        print_json({"studies": rows})
    else:
        screen.show([listed if rows else f"There are no studies in {opened}."])
