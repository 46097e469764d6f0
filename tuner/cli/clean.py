from dataclasses import asdict

import click

from tuner.cli.shared import json_option, print_json
from tuner.core.units import show_bytes


@click.command("clean")
@click.option("--dry-run", is_flag=True, help="Only show what is held.")
@json_option
def command(dry_run: bool, as_json: bool) -> None:
    """Show and free what the tuner has built and downloaded.

    Studies, exported files and your own models stay as they are.

    \b
    Example:
      tune clean --dry-run
    """
    from tuner.commands.clean import clean, held
    from tuner.report import screen
    from tuner.report.console import ConsoleProgress
    from tuner.system.cache import cache_dir, cache_place

    found = held()
    total = sum(entry.bytes for entry in found)
    if found and not dry_run:
        clean(ConsoleProgress())
    if as_json:
        freed = 0 if dry_run else total
        places = {"cache": str(cache_place()), "folder": str(cache_dir())}
        print_json({**places, "held": list(map(asdict, found)), "freed": freed})
    elif found:
        listed = screen.table("size>", "what")
        for entry in found:
            listed.add_row(show_bytes(entry.bytes), entry.what)
        done = "`tune clean` would free" if dry_run else "Freed"
        screen.show([listed, f"{done} {show_bytes(total)} in {cache_dir()}."])
    else:
        screen.show([f"The tuner holds nothing in {cache_dir()}."])
