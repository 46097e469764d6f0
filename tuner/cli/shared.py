"""Arguments, options and output that several commands have."""

import json

import click

from tuner.core.files import DEFAULT_STORAGE

study_argument = click.argument("study", required=False)
storage_option = click.option(
    "--storage",
    default=DEFAULT_STORAGE,
    metavar="PATH|URL",
    show_default=True,
    help="Where studies are kept.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
