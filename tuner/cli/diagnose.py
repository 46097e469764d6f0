from typing import Any

import click

from tuner.cli import run
from tuner.cli.shared import json_option, print_json
from tuner.core.errors import BadInput

# A call is described just as it is for a study.
_PROMPTS = ("prompt", "prompt_files", "prompt_as_text")
_CALL = ("model", *_PROMPTS, "client_options", "think", "answer_tokens")
_PRIVATE = ("ollama", "unload")


@click.command("diagnose", params=[p for p in run.command.params if p.name in _CALL + _PRIVATE])
@click.option("--host", metavar="URL", help="The server. Default: OLLAMA_HOST, else this machine.")
@click.option("--timeout", metavar="90s", help="The time that the call may take. Default: 90s.")
@click.option("--log", metavar="FILE", help="Read a saved server log, and make no call.")
@json_option
def command(
    log: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Say why a call on your running server is slow, and how to fix it.

    It sends your request within a time limit, restarts nothing, and leaves each model's
    keep_alive as it was.

    \b
    Examples:
      tune diagnose --model llama3.1:8b --prompt-file call.txt
      journalctl -u ollama | tune diagnose --log -
    """
    from tuner.commands.diagnose import diagnose, diagnose_log
    from tuner.commands.options import parse_options
    from tuner.diagnose.screen import diagnosis_screen
    from tuner.report import screen
    from tuner.report.console import ConsoleProgress

    if log is None:
        checked = parse_options(**options)
        with ConsoleProgress() as progress:
            diagnosis = diagnose(checked, progress)
    elif any(options.values()) or options["think"] is not None:
        raise BadInput("--log reads a saved log alone, and makes no call. Give it only --json.")
    else:
        diagnosis = diagnose_log(log)
    if as_json:
        print_json(diagnosis.as_json())
    else:
        screen.show(diagnosis_screen(diagnosis))
