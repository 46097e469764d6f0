import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from tuner.cli.shared import storage_option, study_argument, with_home
from tuner.core.errors import BadInput, TunerError
from tuner.system.files import require_writable, write_bytes

FORMATS = (
    "modelfile",
    "env",
    "systemd",
    "snap",
    "homebrew",
    "compose",
    "launchd",
    "powershell",
    "python",
    "json",
    "csv",
)

trial_option = click.option(
    "--trial", type=int, metavar="N", help="Any measured trial, in place of the winner."
)
output_path = click.Path(dir_okay=False, path_type=Path)
force_option = click.option("--force", is_flag=True, help="Replace FILE if it exists.")


@click.command("export")
@study_argument
@storage_option
@click.option(
    "--format",
    "form",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="modelfile",
    show_default=True,
    help="What to export.",
)
@trial_option
@click.option(
    "-o",
    "--output",
    type=output_path,
    callback=with_home,
    metavar="FILE",
    help="The file to write. Default: standard output.",
)
@force_option
def command(
    study: str | None, storage: str, form: str, trial: int | None, output: Path | None, force: bool
) -> None:
    """Print the winner as a Modelfile, server settings, a call or data.

    Each form says how to install and undo it. csv holds all trials.

    \b
    Example:
      tune export --trial 12 -o Modelfile
      tune export --format systemd
    """
    from tuner.commands.steps.recall_workload import own_requests
    from tuner.export.formats import export
    from tuner.report.console import ConsoleProgress
    from tuner.storage.database import Storage

    if output:
        require_free(output, force, Storage(storage).path)
    with Storage(storage).opened() as opened, writing():
        found, progress = opened.get(study), ConsoleProgress()
        workload = own_requests(found, progress) if form == "python" else None
        text = export(found, form, trial, output and output.parent, progress, workload)
        if output:
            write_bytes(output, text.encode())
    if not output:
        click.echo(text.encode(), nl=False)


def require_free(output: Path, force: bool, storage: Path | None) -> None:
    require_writable(output.parent, "-o")
    if os.path.lexists(output) and not output.is_file():
        raise BadInput(f"{output} is not a plain file. Name another with -o.")
    if storage and output.resolve() == storage.resolve():
        raise BadInput(f"{output} holds the studies. Name another file with -o.")
    if output.exists() and not force:
        raise BadInput(f"{output} exists. Add --force to replace it, or name another file.")


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TunerError(f"Can't write the file: {error}. Name another place with -o.") from error
