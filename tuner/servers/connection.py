"""What can be seen of a running server, and leaving it as it was found."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, Self

import psutil

from tuner.core.deadline import Deadline, OutOfTime
from tuner.core.errors import NoPrivateServer, TunerError
from tuner.core.progress import Progress
from tuner.hardware.machine import Machine
from tuner.ollama.devices import Device
from tuner.ollama.errors import OllamaError
from tuner.ollama.log.history import History, read_history
from tuner.ollama.process import resident_bytes
from tuner.ollama.runner_config import RunnerConfig
from tuner.ollama.service import Service
from tuner.ollama.service_kind import Kind
from tuner.ollama.shared_client import SharedClient
from tuner.ollama.variables import speed_settings

RESTORE_SECONDS = 120
_USUAL_STAY_SECONDS = 300
_MARK_LENGTH = 400


class Connection:
    def __init__(
        self, client: SharedClient, service: Service | None, machine: Machine, deadline: Deadline
    ) -> None:
        """Without a `service` on this machine, its variables, log and processes are unknown."""
        self.client = client
        self.service = service
        self.machine = machine
        self.deadline = deadline
        self.version = client.version()
        self.settings = speed_settings(service.variables) if service else {}
        self.settings_from = service.what if service else str(client.address)
        self.runner_config = RunnerConfig()
        if service and service.kind is not Kind.DOCKER:  # a container has files of its own
            with suppress(NoPrivateServer):  # this server reads the file whether or not we can
                self.runner_config = RunnerConfig.read(
                    self.version, service.variables, service.home
                )
        self._found = client.everything_loaded()
        self._mark = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Our settings would otherwise serve the next caller."""
        patience = Deadline(min(max(self.deadline.left, 2), RESTORE_SECONDS))
        with (
            suppress(TunerError, OllamaError, OutOfTime),
            SharedClient(self.client.address, patience, Progress()) as client,
        ):
            client.ours = self.client.ours
            client.unload()
            for entry in self._found:
                if entry["name"] in client.ours:
                    _load_again(client, entry)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        try:
            yield
        except OllamaError:
            self.deadline.cap()  # raises if it is the whole run whose time is up
            raise

    def processes(self) -> list[psutil.Process]:
        return self.service.processes() if self.service else []

    def resident_bytes(self) -> int | None:
        processes = self.processes()
        return resident_bytes(processes) if processes else None

    def log_position(self) -> int:
        """A journal has no offsets, so the place is kept by the text that ends there."""
        self._mark = self._log()[-_MARK_LENGTH:]
        return 1

    def history(self, since: int = 0) -> History:
        text = self._log()
        if since:
            marked = self._mark and self._mark in text
            text = text.rpartition(self._mark)[2] if marked else ""
        return read_history(text)

    def devices(self) -> list[Device]:
        return self.history().gpus or []

    def _log(self) -> str:
        return self.service.log() if self.service else ""


def _load_again(client: SharedClient, entry: Mapping[str, Any]) -> None:
    seconds = _seconds_left(entry)
    if seconds <= 0:
        return
    context = entry.get("context_length")
    options = {"num_ctx": context} if context else {}
    # A short stay would stick, and make it reload for every later caller.
    stay = -1 if seconds > 1e9 else max(seconds, _USUAL_STAY_SECONDS)
    client.ask(client.naming(entry) | {"options": options, "keep_alive": stay})


def _seconds_left(entry: Mapping[str, Any]) -> int:
    with suppress(ValueError, KeyError, TypeError):
        left = datetime.fromisoformat(entry["expires_at"]) - datetime.now(UTC)
        return int(left.total_seconds())
    return 0
