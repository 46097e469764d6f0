from pathlib import Path

import click

from tuner.cli.shared import storage_option, study_argument
from tuner.core.errors import BadInput
from tuner.core.files import require_writable, write_bytes


@click.command("export")
@study_argument
@storage_option
@click.option(
    "--format",
    "form",
    type=click.Choice(["modelfile", "env"]),
    default="modelfile",
    show_default=True,
)
@click.option("--trial", type=int, metavar="N", help="Any measured trial, in place of the winner.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def command(
    study: str | None, storage: str, form: str, trial: int | None, output: Path | None, force: bool
) -> None:
    """Print the winner as a Modelfile, or its server settings.

    \b
    Example:
      tune export --trial 12 -o Modelfile
    """
    from tuner.export.folder import env_file
    from tuner.export.handover import Handover
    from tuner.export.modelfile import modelfile
    from tuner.report.console import ConsoleProgress
    from tuner.study.storage import Storage

    if output:
        require_writable(output.parent, "-o")
        if output.exists() and not force:
            raise BadInput(f"{output} exists. Add --force to replace it, or name another file.")
    with Storage(storage).opened() as opened:
        handover = Handover.of(opened.get(study), trial)
        folder = output.parent if output else Path(handover.study.out or "tuned")
        if form == "env":
            text = env_file(handover)
        else:
            text = modelfile(handover, folder, ConsoleProgress(), relative=bool(output))
    if output:
        write_bytes(output, text.encode())
    else:
        click.echo(text.encode(), nl=False)
