"""`--serve-command`: the user's way to start a server, in a file that stands for a program.

A study then notes that file as it would note `ollama`, and never the command's text.
"""

import hashlib
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from tuner.core.cache import cache_dir
from tuner.core.errors import BadInput, did_you_mean
from tuner.core.files import replacing, require_writable
from tuner.ollama.variables import speed_settings

PLACEHOLDERS = ("port", "env_file", "cache")
_PLACEHOLDER = re.compile(r"(?<![$\{])\{([a-z_-]+)\}")  # not ${NAME}, and not a Go template
_SUFFIX = ".serve-command"


def saved(command: str) -> Path:
    for name in _PLACEHOLDER.findall(command):
        if name not in PLACEHOLDERS:
            raise BadInput(
                f"--serve-command has no {{{name}}}.{did_you_mean(name, PLACEHOLDERS)} It has "
                "{port}, {env_file} and {cache}."
            )
    require_writable(cache_dir(), "the variable TUNER_CACHE")
    data = command.encode(errors="surrogateescape")
    path = cache_dir() / "commands" / (hashlib.sha256(data).hexdigest()[:16] + _SUFFIX)
    with replacing(path) as partial:
        partial.touch(0o600)
        partial.write_bytes(data)
    return path


def is_launcher(program: str | Path) -> bool:
    return Path(program).suffix == _SUFFIX


def prepare(launcher: Path, variables: Mapping[str, str], home: Path) -> tuple[str, dict[str, str]]:
    """The shell's command line and its environment, for a server with these variables."""
    try:
        command = launcher.read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise BadInput("The --serve-command is gone from the cache. Give it again.") from error
    env_file = home / "server.env"
    env_file.write_text("".join(f"{n}={v}\n" for n, v in variables.items()), encoding="utf-8")
    port = variables["OLLAMA_HOST"].rpartition(":")[2]
    values = dict(zip(PLACEHOLDERS, (port, str(env_file), str(cache_dir())), strict=True))
    # Docker and its like need the user's own environment, but Ollama must get only ours.
    settings = speed_settings(os.environ)
    theirs = {
        n: v for n, v in os.environ.items() if not n.startswith("OLLAMA_") and n not in settings
    }
    return _PLACEHOLDER.sub(lambda match: _quoted(values[match[1]]), command), {
        **theirs,
        **variables,
    }


def _quoted(text: str) -> str:
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)
