"""The process of a private server: its own port, store and home, and no life beyond ours."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from tuner.core.deadline import Deadline
from tuner.ollama.client import Client
from tuner.ollama.devices import Device
from tuner.ollama.errors import OllamaError, TimedOut
from tuner.ollama.launcher import FailedStart, Launcher
from tuner.ollama.log.events import Listening
from tuner.ollama.log.history import History, last_words, read_history
from tuner.ollama.service import log_ends
from tuner.ollama.variables import PRIVATE_MARK, inherited
from tuner.ollama.watchdog import STILL_SECONDS, Watchdog
from tuner.system.processes import guarded, is_running

START_SECONDS = 120  # finding several GPUs can take a minute
_SILENT_SECONDS = 5
LOG_START_BYTES = 2_000_000
_PORT_TAKEN = "(?i)address already in use|port is already allocated|one usage of each socket"


class ServerProcess:
    def __init__(
        self,
        launcher: Launcher,
        store: Path,
        home: Path,
        deadline: Deadline,
        users_environment: Mapping[str, str] | None = None,
    ) -> None:
        """The user's environment is our own, unless one is given."""
        self.launcher = launcher
        self.store = store
        self.home = home
        self.deadline = deadline
        self.client = Client("http://127.0.0.1:0", deadline)
        self.version = ""
        self.environment: dict[str, str] = {}
        self._settings: dict[str, str] = {}
        self._guardian: subprocess.Popen[bytes] | None = None
        self._inherited = inherited(users_environment or os.environ)
        self._log = home / "server.log"
        self._watchdog: Watchdog | None = None
        self._working = False
        self._devices: list[Device] | None = None

    @property
    def program(self) -> Path:
        return self.launcher.path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def runs_with(self, settings: Mapping[str, str]) -> bool:
        alive = self._guardian is not None and self._guardian.poll() is None
        return alive and self._settings == settings

    def start(self, settings: Mapping[str, str]) -> None:
        """Have the server running with these variables. One that already is, is left alone."""
        if self.runs_with(settings):
            return
        for _ in range(3):  # another program can take the port before the server binds it
            self.stop()
            self._launch(settings)
            if self._wait_until_ready():
                self.launcher.check_started(self.client, self.store)
                return
            if not re.search(_PORT_TAKEN, self.log()):
                break
        failed = FailedStart(
            log=self.log(),
            last_words=self.last_words(),
            hung=self.runs_with(settings),
            started_before=bool(self.version),
        )
        self.stop()
        raise self.launcher.explain(failed)

    def stop(self) -> None:
        """Returns once the runners, and with them their memory, are gone."""
        guardian = self._guardian
        family = self._family()
        if guardian is None:
            return
        self._guardian = None
        if self._watchdog:
            self._watchdog.dismiss()
        self.client.close()
        _dismiss(guardian)
        guardian.wait()
        for process in family:
            with suppress(psutil.Error):
                process.kill()  # only matters if the guardian was itself killed
        deadline = time.monotonic() + 60
        while any(is_running(process.pid) for process in family) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.launcher.check_stopped(self.environment["OLLAMA_HOST"])

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Within the block, a server that hangs is ended, and its failure says so."""
        before = self._working
        self._working = True
        try:
            yield
        except OllamaError as failure:
            self.deadline.cap()
            if not (self._watchdog and self._watchdog.found_hung):
                raise
            reason = f"the server hung: it did no work for {STILL_SECONDS:g} s"
            raise TimedOut(reason) from failure
        finally:
            self._working = before

    def processes(self) -> list[psutil.Process]:
        found = self._family()
        if found:
            found += self.launcher.detached_processes(self.store)
        return list(dict.fromkeys(found))

    def _family(self) -> list[psutil.Process]:
        if (guardian := self._guardian) and guardian.poll() is None:
            with suppress(psutil.Error):
                return psutil.Process(guardian.pid).children(recursive=True)
        return []

    def resident_bytes(self) -> int:
        return resident_bytes(self.processes())

    def log_position(self) -> int:
        return self._log.stat().st_size

    def log(self, since: int = 0) -> str:
        return log_ends(self._log, since).decode(errors="replace")

    def history(self, since: int = 0) -> History:
        return read_history(self.log(since))

    def last_words(self, since: int = 0) -> str:
        return last_words(self.history(since).events)

    def devices(self) -> list[Device]:
        """The GPUs that it found as it started."""
        if self._devices is None:
            self._devices = read_history(self._log_start()).gpus or []
        return self._devices

    def _log_start(self) -> str:
        with self._log.open("rb") as file:
            return file.read(LOG_START_BYTES).decode(errors="replace")

    def _launch(self, settings: Mapping[str, str]) -> None:
        address = f"127.0.0.1:{free_port()}"
        self.home.mkdir(parents=True, exist_ok=True)
        self._settings = dict(settings)
        self._devices = None
        ours = {
            **settings,
            "OLLAMA_HOST": address,
            "OLLAMA_MODELS": str(self.store),
            "OLLAMA_NOPRUNE": "1",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            PRIVATE_MARK: "1",
        }
        invocation = self.launcher.prepare(ours, self._inherited, self.home)
        self.environment = invocation.environment
        with self._log.open("wb") as log:
            guardian = guarded(invocation.command, env=self.environment, stdout=log, stderr=log)
        self._guardian = guardian
        if self.launcher.runs_as_child:  # or it would look idle while it works
            self._watchdog = Watchdog(
                self.deadline,
                awaited=lambda: self._working,
                processes=self._family,
                end=lambda: _dismiss(guardian),
            )
        self.client = Client(f"http://{address}", self.deadline)

    def _wait_until_ready(self) -> bool:
        started = time.monotonic()
        while self.runs_with(self._settings) and time.monotonic() < started + START_SECONDS:
            with suppress(OllamaError):
                if self._has_port(has_had_time=time.monotonic() > started + _SILENT_SECONDS):
                    self.version = self.client.version()
                    return True
            time.sleep(self.deadline.cap(0.02))
        return False

    def _has_port(self, *, has_had_time: bool) -> bool:
        """Another program may have taken it first, and must get none of our requests."""
        if not self.launcher.runs_as_child:
            return True  # there is no telling, so the launcher checks the server that answers
        address = self.environment["OLLAMA_HOST"]
        listening = read_history(self._log_start()).events.last(Listening)
        if listening and listening.address == address:
            return True
        if not (self.log_position() or has_had_time):
            return False  # on Windows, a process's ports are picked from a list of all
        for process in self._family():
            try:
                open_ports = (c for c in process.net_connections("tcp4") if not c.raddr)
                if any(address.endswith(f":{connection.laddr.port}") for connection in open_ports):
                    return True
            except psutil.Error as error:
                return isinstance(error, psutil.AccessDenied)
        return False


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _dismiss(guardian: "subprocess.Popen[bytes]") -> None:
    assert guardian.stdin
    guardian.stdin.close()
