"""A login agent for the macOS app, because `launchctl setenv` alone is lost at a restart."""

import plistlib
import re
from itertools import chain

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments

_LABEL = "local.ollama-tuner"
FOLDER = "~/Library/LaunchAgents"
PLACE = f"{FOLDER}/{_LABEL}.plist"
# The values are arguments, so the shell never reads them as commands.
_SET_EACH = 'while [ $# -gt 0 ]; do launchctl setenv "$1" "$2"; shift 2; done'
_HOW = (
    EVERY_MODEL,
    f"Install: save this as {PLACE}, run",
    f"  launchctl bootstrap gui/$(id -u) {PLACE}",
    "  and quit and reopen Ollama. Reopen it after a login too, if it started before the agent.",
    f"Undo: delete {PLACE}, then log out and in.",
    "The context length in the app's own settings outranks OLLAMA_CONTEXT_LENGTH.",
)


def agent(handover: Handover, progress: Progress) -> str:
    pairs = chain.from_iterable(handover.plain_variables(progress).items())
    arguments = ["/bin/sh", "-c", _SET_EACH, "sh", *pairs]
    text = plistlib.dumps({"Label": _LABEL, "ProgramArguments": arguments, "RunAtLoad": True})
    # XML allows no two hyphens in a row in a comment.
    header = re.sub(r"-(?=-)", "- ", comments([*handover.header, *_HOW], " "))
    return text.decode().replace("<plist", f"<!--\n{header}-->\n<plist", 1)
