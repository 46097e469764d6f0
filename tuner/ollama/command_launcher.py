"""Starts a server by the user's `--serve-command`, which may put it in a container.

The command is kept in a file. A study notes that file as it would note `ollama`, and never the
command's text.
"""

import hashlib
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from tuner.core.errors import BadInput, TunerError, did_you_mean
from tuner.ollama.client import Client
from tuner.ollama.errors import OllamaError
from tuner.ollama.launcher import FailedStart, Invocation
from tuner.ollama.model import DEFAULT_REGISTRY, Model, Name
from tuner.ollama.store import Store
from tuner.ollama.variables import speed_settings
from tuner.system.cache import cache_dir, made_cache
from tuner.system.files import write_bytes
from tuner.system.processes import UNREADABLE
from tuner.system.quoting import subprocess_word

PLACEHOLDERS = ("port", "env_file", "cache")
LINGER_SECONDS = 20  # for a container to close its port once its command has ended
_PLACEHOLDER = re.compile(r"(?<![$\{])\{([a-z_-]+)\}")  # not ${NAME}, and not a Go template
_MARKER = Name(DEFAULT_REGISTRY, "scratch", "marker", "latest")


@dataclass(frozen=True)
class CommandLauncher:
    path: Path

    executable = None
    runs_as_child = False

    @classmethod
    def saved(cls, command: str) -> Self:
        for name in _PLACEHOLDER.findall(command):
            if name not in PLACEHOLDERS:
                raise BadInput(
                    f"--serve-command has no {{{name}}}.{did_you_mean(name, PLACEHOLDERS)} It has "
                    "{port}, {env_file} and {cache}."
                )
        data = command.encode(errors="surrogateescape")
        digest = hashlib.sha256(data).hexdigest()[:16]
        path = made_cache() / "commands" / f"{digest}.serve-command"
        write_bytes(path, data)
        return cls(path)

    @property
    def digest(self) -> str:
        return self.path.stem

    def command(self) -> str:
        try:
            return self.path.read_bytes().decode(errors="surrogateescape")
        except OSError as error:
            raise BadInput("The --serve-command is gone from the cache. Give it again.") from error

    def prepare(
        self, variables: Mapping[str, str], inherited: Mapping[str, str], home: Path
    ) -> Invocation:
        # Made here, or a container's root would own them and we could add nothing.
        for folder in ("blobs", "manifests"):
            Path(variables["OLLAMA_MODELS"], folder).mkdir(parents=True, exist_ok=True)
        command = self.command()
        env_file = home / "server.env"
        env_file.write_text("".join(f"{n}={v}\n" for n, v in variables.items()), encoding="utf-8")
        values = {
            "port": _port_of(variables["OLLAMA_HOST"]),
            "env_file": str(env_file),
            "cache": str(cache_dir()),
        }
        line = _PLACEHOLDER.sub(lambda match: subprocess_word(values[match[1]]), command)
        return Invocation([line], {**_shell_environment(), **variables})

    def check_started(self, client: Client, store: Path) -> None:
        """It must use our store, or the models that we build and pull would land in the user's."""
        ours = Store(store)
        ours.link(_MARKER, Model("", {}, []))
        try:
            names = [entry["name"] for entry in client.models()]
        finally:
            ours.manifest(_MARKER).unlink()
        if str(_MARKER) not in names:
            raise BadInput(
                "The server of --serve-command doesn't use the store that OLLAMA_MODELS names. "
                "Pass it the variables in {env_file}, and mount {cache} at the same path."
            )

    def check_stopped(self, address: str) -> None:
        deadline = time.monotonic() + LINGER_SECONDS
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", int(_port_of(address)))):
                    return
            time.sleep(0.05)
        raise TunerError(
            f"The server at {address} still runs, though --serve-command has ended. Stop it, "
            "and have the command stay in the foreground and pass SIGTERM on."
        )

    def explain(self, start: FailedStart) -> Exception:
        """A server that never worked is the command's fault; a later one, the settings'."""
        words = start.last_words or start.log.strip()[-200:] or "it said nothing"
        if start.started_before:
            return OllamaError(f"--serve-command gave no server: {words}")
        return TunerError(
            f"--serve-command gave no server: {words}\nIt must run `ollama serve` in the "
            "foreground, listening on {port} of 127.0.0.1."
        )

    def detached_processes(self, store: Path) -> list[psutil.Process]:
        """A container's runner names a blob in our store, and its parent is the server."""
        found = []
        for process in psutil.process_iter():
            with suppress(*UNREADABLE):
                if str(store / "blobs") in " ".join(process.cmdline()):
                    found += [psutil.Process(process.ppid()), process]
        return found


def _shell_environment() -> dict[str, str]:
    """Docker and its like need the user's own environment, but Ollama must get only ours."""
    settings = speed_settings(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("OLLAMA_") and name not in settings
    }


def _port_of(address: str) -> str:
    return address.rpartition(":")[2]
