from dataclasses import asdict

import click

from tuner.cli.export import trial_option
from tuner.cli.shared import json_option, print_json, storage_option, study_argument


@click.command("apply")
@study_argument
@storage_option
@click.option("--name", required=True, metavar="MODEL", help="What to call the new model.")
@trial_option
@click.option("--host", metavar="URL", help="Your server. Default: OLLAMA_HOST, or the local one.")
@click.option("--force", is_flag=True, help="Replace MODEL if it exists, and keep a copy of it.")
@json_option
def command(
    study: str | None,
    storage: str,
    name: str,
    trial: int | None,
    host: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Create the winner in your Ollama, and print the server steps that remain.

    It never runs sudo, and restarts nothing.

    \b
    Example:
      tune apply --name llama-fast
    """
    apply_and_tell(storage, study, name, trial=trial, host=host, force=force, as_json=as_json)


def apply_and_tell(
    storage: str,
    study: str | None,
    name: str,
    *,
    trial: int | None = None,
    host: str | None = None,
    force: bool = False,
    as_json: bool = False,
) -> None:
    from tuner.commands.apply import apply
    from tuner.export import steps
    from tuner.export.handover import Handover
    from tuner.report import screen
    from tuner.report.console import ConsoleProgress
    from tuner.storage.database import Storage

    with Storage(storage).opened() as opened, ConsoleProgress() as progress:
        handover = Handover.asked_for(opened.get(study), trial, progress)
        applied = apply(handover, name, host, force, progress)
    if as_json:
        print_json(asdict(applied))
        return
    left = steps.after_apply(
        handover, opened, name, applied.host, applied.original, applied.untuned
    )
    done = f"{'Replaced' if applied.replaced else 'Created'} {name} at {applied.host}."
    what = f"It is trial {applied.trial} of the study {applied.study}, which tuned {applied.tuned}."
    screen.show([done, *screen.steps([(what, []), (handover.claim, []), *left])])
