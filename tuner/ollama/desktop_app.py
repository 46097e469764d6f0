"""The desktop app of Windows and macOS, as it would start its server. It is only read."""

import os
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

from tuner.knobs.table import BY_VARIABLE
from tuner.ollama.service import Service
from tuner.ollama.service_kind import Kind
from tuner.ollama.variables import SPEED_VARIABLES
from tuner.system.processes import output_of


def desktop_app() -> Service | None:
    """None where it has never run."""
    if not (place := _place()) or not place[1].is_file():
        return None
    kind, database = place
    inherited = dict(os.environ) if kind is Kind.WINDOWS else _launchd_variables()
    return Service(kind, "the desktop app", inherited | _settings(database), home=Path.home())


def _place() -> tuple[Kind, Path] | None:
    if sys.platform == "win32":
        return Kind.WINDOWS, Path(os.environ.get("LOCALAPPDATA", ""), "Ollama", "db.sqlite")
    if sys.platform == "darwin":
        return Kind.MAC_APP, Path.home() / "Library/Application Support/Ollama/db.sqlite"
    return None


def _launchd_variables() -> dict[str, str]:
    """An app gets none of a shell's."""
    names = {*BY_VARIABLE, *SPEED_VARIABLES, "OLLAMA_MODELS"}
    values = {name: output_of("launchctl", "getenv", name).removesuffix("\n") for name in names}
    return {name: value for name, value in values.items() if value}


def _settings(database: Path) -> dict[str, str]:
    """They outrank the variables of the same meaning."""
    # Even a reader would create the journal's files, unless it is told that there are none.
    mode = "mode=ro" if Path(f"{database}-wal").exists() else "immutable=1"
    place, settings = f"{database.absolute().as_uri()}?{mode}", {}
    with suppress(sqlite3.Error), closing(sqlite3.connect(place, uri=True)) as connection:
        for models, context in connection.execute("SELECT models, context_length FROM settings"):
            if models and Path(models).exists():
                settings["OLLAMA_MODELS"] = models
            if context:
                settings["OLLAMA_CONTEXT_LENGTH"] = str(context)
    return settings
