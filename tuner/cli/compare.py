from contextlib import suppress
from typing import Any

import click

from tuner.cli.shared import as_text_option, json_option, storage_option
from tuner.cli.show import print_comparison
from tuner.cli.workload_options import (
    check_option,
    client_option,
    ollama_option,
    prompt_file_option,
    prompt_option,
    serve_command_option,
    study_option,
    think_option,
    unload_option,
)


@click.command("compare")
@click.option(
    "--model",
    "models",
    metavar="M",
    multiple=True,
    help="Your present model, and then each to compare it with. Default: the one that the "
    "requests name, else the loaded or the newest, against all that are installed.",
)
@prompt_option
@prompt_file_option
@as_text_option
@client_option
@think_option
@check_option
@click.option("--in-full", is_flag=True, help="Ask hopeless models to the end too.")
@click.option(
    "--timeout",
    metavar="30m",
    help="Stop after this time. A rerun goes on, or with --check begins anew.",
)
@unload_option
@study_option
@storage_option
@click.option("--keep-text", is_flag=True, help="Store the wrong values, not only where they are.")
@ollama_option
@serve_command_option
@json_option
def command(models: tuple[str, ...], in_full: bool, as_json: bool, **options: Any) -> None:
    """Find the fastest of your models that gets your requests right as often.

    \b
    Example:
      tune compare --prompt-file tickets.jsonl
    """
    from tuner.commands.compare import Interrupted, run
    from tuner.commands.options import parse_options
    from tuner.report.console import ConsoleProgress

    try:
        with ConsoleProgress() as progress:
            standings = run(models, parse_options(**options), progress, in_full=in_full)
    except Interrupted as interruption:
        with suppress(OSError):  # The terminal may be what has gone.
            print_comparison(interruption.standings, as_json)
        raise
    print_comparison(standings, as_json)
