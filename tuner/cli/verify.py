import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from tuner.cli.shared import as_text_option, json_option, print_json, storage_option, study_argument

if TYPE_CHECKING:
    from tuner.commands.steps.inspect_server import Inspection


@click.command("verify")
@study_argument
@storage_option
@click.option("--prompt", metavar="TEXT", help="The study's --prompt, as only its hash is stored.")
@click.option(
    "--prompt-file",
    "prompt_files",
    metavar="F",
    multiple=True,
    help="A prompt file that has moved. Default: the study's files, read again.",
)
@as_text_option
@click.option("--host", metavar="URL", help="Check that this server runs the winner's settings.")
@click.option("--name", metavar="MODEL", help="The winner on that server. Default: look for it.")
@click.option("--model", metavar="M", help="The untuned model, if it has moved.")
@click.option("--ollama", metavar="PATH", help="The Ollama program for the private server.")
@click.option("--serve-command", metavar="COMMAND", help="What starts the private server.")
@json_option
def command(
    study: str | None, storage: str, name: str | None, as_json: bool, **options: Any
) -> None:
    """Time the winner against your old settings again, now.

    Says what has changed since the study. Exits 1 unless the gain holds, and with --host also
    unless the server runs the winner.

    \b
    Example:
      tune verify --host localhost:11434
    """
    from tuner.commands.verify import verify
    from tuner.report import screen
    from tuner.report.console import ConsoleProgress
    from tuner.storage.database import Storage

    with Storage(storage).opened() as opened, ConsoleProgress() as progress:
        found = verify(opened.get(study), options.pop("host"), name, progress, **options)
    if as_json:
        print_json(found.as_json())
    else:
        lists = [("Changed since the study:", found.changed or ["Nothing."])]
        server = found.server
        lists += _about_the_server(server) if server else []
        not_running = None
        if server and server.faults:
            not_running = f"{server.host} doesn't run the winner:", server.faults
        before = found.before if found.had_gain else None
        screen.show(screen.verification(found.result, before, found.timed_on, lists, not_running))
    sys.exit(0 if found.holds else 1)


def _about_the_server(server: "Inspection") -> Iterator[tuple[str, list[str]]]:
    if server.as_options and not server.faults:
        how = "No model there has the tuned parameters: send them with each call, or `tune apply`."
        yield f"{server.host} can run the winner as {server.model}.", [how]
    elif not server.faults:
        yield f"{server.host} has the winner as {server.model}.", []
    if server.unverified:
        yield "It doesn't show:", server.unverified
