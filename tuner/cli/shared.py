"""Arguments, options and output that several commands have."""

import json
import os
from pathlib import Path

import click

from tuner.core.errors import TunerError
from tuner.core.units import parse_count
from tuner.system.files import DEFAULT_STORAGE


def _study_names(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    from tuner.storage.database import Storage

    try:
        with Storage(ctx.params.get("storage") or DEFAULT_STORAGE).opened() as storage:
            return [name for name in storage.names() if name.startswith(start)]
    except TunerError:
        return []


def count(text: str | int) -> int:
    if (number := parse_count(str(text))) is None:
        raise ValueError(f"{text!r} is no whole number. Write it like 8192 or 8k.")
    return number


def with_home(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Windows' shells leave a `~` as it is."""
    return path and Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib raises for ~nobody


study_argument = click.argument("study", required=False, shell_complete=_study_names)
storage_option = click.option(
    "--storage",
    default=DEFAULT_STORAGE,
    metavar="PATH|URL",
    show_default=True,
    help="Where studies are kept.",
)
as_text_option = click.option(
    "--prompt-as-text",
    is_flag=True,
    help="Take each prompt file as one plain prompt, even if it holds requests in JSON.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
