import sys
from typing import Any

import click

from tuner.cli.shared import as_text_option, json_option, print_json, storage_option, study_argument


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
@click.option("--host", metavar="URL", help="Load the winner there, and check its settings.")
@click.option("--name", metavar="MODEL", help="The winner on that server. Default: look for it.")
@click.option("--model", metavar="M", help="The untuned model, if it has moved.")
@click.option("--ollama", metavar="PATH", help="The Ollama program for the private server.")
@click.option("--serve-command", metavar="COMMAND", help="What starts the private server.")
@json_option
def command(
    study: str | None, storage: str, name: str | None, as_json: bool, **options: Any
) -> None:
    """Say whether your server runs the winner, and time it against your old settings again.

    Says what has changed since the study. Exits 1 unless the gain holds, and with --host also
    unless the server runs the winner.

    \b
    Example:
      tune verify --host localhost:11434
    """
    from tuner.commands.verify import about_the_server, verify
    from tuner.report import screen
    from tuner.report.console import ConsoleProgress
    from tuner.storage.database import Storage

    with Storage(storage).opened() as opened, ConsoleProgress() as progress:
        found = verify(opened.get(study), options.pop("host"), name, progress, **options)
    if as_json:
        print_json(found.as_json())
    else:
        runs_winner = bool(found.seen and found.seen.runs_winner)
        server = screen.server_state(*about_the_server(found.seen), is_well=runs_winner)
        before = found.before if found.had_gain else None
        gain = screen.verification(found.result, before, found.timed_on, found.changed, runs_winner)
        screen.show([*server, *gain])
    sys.exit(0 if found.holds else 1)
