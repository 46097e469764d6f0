"""llama.cpp's own files of settings, which llama-server reads at every load."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tuner.core.errors import NoPrivateServer, TunerError
from tuner.ollama.capabilities import reads_runner_config

_FILE = Path("llama.cpp", "config.ini")


def config_home(variables: Mapping[str, str], home: Path) -> dict[str, str]:
    """The variables that lead a server with another home folder to the same files."""
    if os.name == "nt":
        known = {**os.environ, **{name.upper(): text for name, text in variables.items()}}
        return {name: known[name] for name in ("PROGRAMDATA", "APPDATA") if name in known}
    return {"XDG_CONFIG_HOME": variables.get("XDG_CONFIG_HOME") or str(home / ".config")}


@dataclass(frozen=True)
class RunnerConfig:
    paths: tuple[Path, ...] = ()
    digest: str | None = None  # None where none of them holds anything

    @classmethod
    def read(cls, version: str, variables: Mapping[str, str], home: Path) -> Self:
        if not reads_runner_config(version):
            return cls()
        system = [] if os.name == "nt" else ["/etc"]
        folders = [*system, *config_home(variables, home).values()]
        paths = tuple(Path(folder) / _FILE for folder in folders)
        return cls(paths, _digest(paths))

    def require_unchanged(self) -> None:
        if _digest(self.paths) != self.digest:
            raise TunerError(
                f"llama.cpp's settings in {' or '.join(map(str, self.paths))} have changed during "
                "this run, and trials are never mixed. Undo that to resume the study, or run this "
                "again to start one with the new settings."
            )


def _digest(paths: tuple[Path, ...]) -> str | None:
    texts = []
    # pathlib would raise for a folder that is closed to us, where llama.cpp sees no file.
    for path in filter(os.path.isfile, paths):
        try:
            texts.append(path.read_bytes().strip())
        except OSError as error:
            raise NoPrivateServer(
                f"Can't read {path}, which has settings of your server: {error.strerror}.",
                "Get read access (for the Linux service, join the group `ollama`).",
            ) from error
    return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16] if any(texts) else None
