"""The command line: parse, call, print. Commands import the rest late, so that help is quick."""

import sys
from typing import Any

import click
from click.shell_completion import CompletionItem

from tuner.cli import (
    apply,
    clean,
    dashboard,
    diagnose,
    export,
    listing,
    plan,
    report,
    run,
    show,
    verify,
)
from tuner.core.errors import TunerError
from tuner.core.signals import treat_all_as_ctrl_c

INTERRUPTED = 130


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and ctx.resilient_parsing:  # the shell is completing a command's name
            return super().parse_args(ctx, args)
        if not args or (args[0].startswith("-") and args[0] not in ("-h", "--help", "--version")):
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if incomplete.startswith("-"):
            return run.command.shell_complete(click.Context(run.command), incomplete)
        return super().shell_complete(ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TunerError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted. The same command goes on from here.", err=True)
            sys.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ollama-tuner")
def main() -> None:
    """Find Ollama settings that are measurably faster, with the same answers.

    Without a command, `run` is meant. `tune run --help` lists its options.

    \b
    Example:
      tune --model llama3.1:8b --prompt-file call.txt --trials 50
    """
    treat_all_as_ctrl_c()


for _module in (
    run,
    diagnose,
    plan,
    listing,
    show,
    export,
    apply,
    verify,
    report,
    dashboard,
    clean,
):
    main.add_command(_module.command)
