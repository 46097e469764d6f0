from dataclasses import asdict
from pathlib import Path

import click

from tuner.cli.shared import json_option, print_json, with_home
from tuner.core.errors import TunerError


@click.command("record")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    callback=with_home,
    default="calls.jsonl",
    metavar="FILE",
    show_default=True,
    help="A new file for the requests.",
)
@click.option("--host", metavar="URL", help="Your server. Default: OLLAMA_HOST, or the local one.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=11435,
    metavar="N",
    show_default=True,
    help="The recorder's port; 0 takes any free one.",
)
@json_option
def command(output: Path, host: str | None, port: int, as_json: bool) -> None:
    """Record your application's requests on their way to Ollama.

    Point the application at the recorder, work as usual, and press Ctrl-C. The file holds the
    full text of your requests, but no headers, and only you can read it.

    \b
    Example:
      tune record -o calls.jsonl
    """
    from tuner.commands.record import record
    from tuner.record import words
    from tuner.report import screen
    from tuner.report.console import ConsoleProgress, console

    def announce(steps: list[words.Step]) -> None:
        for part in screen.steps(steps):
            console(stderr=True).print(part)

    # Not entered, as its live line would only take time from the answers.
    summary = record(output, host, port, ConsoleProgress(), announce)
    if as_json:
        print_json(asdict(summary))
    else:
        screen.show(["", *screen.steps(words.closing(summary))])
    if summary.lost:
        raise TunerError(
            f"{words.requests(summary.lost)} couldn't be written to {output}. "
            "For a whole recording, make room and record again."
        )
