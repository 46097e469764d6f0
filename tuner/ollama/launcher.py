"""How a private server's process is started: by the `ollama` program, or by the user's command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil

from tuner.ollama.client import Client


@dataclass(frozen=True)
class Invocation:
    command: list[str]  # a single word is a line for the shell
    environment: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class FailedStart:
    log: str
    last_words: str
    hung: bool  # it was still running when the wait ended
    started_before: bool


class Launcher(Protocol):
    @property
    def path(self) -> Path:
        """The file that a study notes as its program."""

    @property
    def executable(self) -> Path | None:
        """The `ollama` program, where the tuner can run it itself."""

    @property
    def runs_as_child(self) -> bool:
        """Whether the server's work and its port show among our own child processes."""

    def prepare(
        self, variables: Mapping[str, str], inherited: Mapping[str, str], home: Path
    ) -> Invocation:
        """`variables` are those that the server must get, and `inherited` the user's others."""

    def check_started(self, client: Client, store: Path) -> None:
        """Raises if a server that answers is unfit for use."""

    def check_stopped(self, address: str) -> None:
        """Raises if the server has outlived the process that we started."""

    def explain(self, start: FailedStart) -> Exception: ...

    def detached_processes(self, store: Path) -> list[psutil.Process]:
        """Those of the server that are no children of ours."""
