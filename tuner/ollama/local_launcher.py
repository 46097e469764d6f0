"""Starts `ollama serve` as our own child, with a home of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from tuner.ollama.client import Client
from tuner.ollama.errors import OllamaError
from tuner.ollama.launcher import FailedStart, Invocation

_FOLDER_VARIABLES = ("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP")


@dataclass(frozen=True)
class LocalLauncher:
    path: Path

    runs_as_child = True

    @property
    def executable(self) -> Path:
        return self.path

    def prepare(
        self, variables: Mapping[str, str], inherited: Mapping[str, str], home: Path
    ) -> Invocation:
        folders = dict.fromkeys(_FOLDER_VARIABLES, str(home))
        return Invocation([str(self.path), "serve"], {**inherited, **variables, **folders})

    def check_started(self, client: Client, store: Path) -> None:
        """Its variables come straight from us."""

    def check_stopped(self, address: str) -> None:
        """It ends with our other children."""

    def explain(self, start: FailedStart) -> Exception:
        silence = "it gave no answer" if start.hung else "it said nothing"
        words = start.last_words or silence
        return OllamaError(f"`{self.path} serve` didn't start: {words}")

    def detached_processes(self, store: Path) -> list[psutil.Process]:
        return []
