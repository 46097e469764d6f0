"""Lines for the file from which `brew services` takes variables. They outrank its own."""

import os
from pathlib import Path

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments
from tuner.ollama.service_kind import BREW_RESTART
from tuner.system.quoting import posix_word

_HOW = (
    EVERY_MODEL,
    "Install: add this to ~/.homebrew/services/ollama.env, which only you may write to, and run",
    f"  {BREW_RESTART}",
    "Undo: take it out, and run the same.",
)


def services_folder() -> str:
    """As a word for a shell."""
    chosen = os.environ.get("XDG_CONFIG_HOME")
    return posix_word(str(Path(chosen, "homebrew/services"))) if chosen else "~/.homebrew/services"


def env_lines(handover: Handover, progress: Progress) -> str:
    lines = (f"{name}={value}\n" for name, value in handover.plain_variables(progress).items())
    # The file's last line may have no end.
    return "\n" + comments([*handover.header, *_HOW]) + "".join(lines)
