"""A private `ollama serve`: its own port, store and home, and no life beyond ours."""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.outcome import Status, TrialFailed
from tuner.core.processes import guarded, is_running
from tuner.ollama import launcher
from tuner.ollama.client import Client
from tuner.ollama.devices import Device
from tuner.ollama.log.events import Listening
from tuner.ollama.log.history import History, last_words, read_history
from tuner.ollama.model import DEFAULT_REGISTRY, Model, Name
from tuner.ollama.service import log_ends
from tuner.ollama.store import Store
from tuner.ollama.variables import PRIVATE_MARK, inherited
from tuner.ollama.watchdog import STILL_SECONDS, Watchdog

START_SECONDS = 120  # finding several GPUs can take a minute
LOG_START_BYTES = 2_000_000
LINGER_SECONDS = 20  # for a container to close its port once its command has ended
_PORT_TAKEN = "(?i)address already in use|port is already allocated|one usage of each socket"


class Server:
    _watchdog: Watchdog | None = None
    _working = False
    _devices: list[Device] | None = None

    def __init__(
        self,
        program: Path,
        store: Path,
        home: Path,
        deadline: Deadline,
        users_environment: Mapping[str, str] | None = None,
    ) -> None:
        """The user's environment is our own, unless one is given."""
        self._inherited = inherited(users_environment or os.environ)
        self.program, self.store, self.home, self.deadline = program, store, home, deadline
        self.client = Client("http://127.0.0.1:0", deadline)
        self.version = ""
        self.environment: dict[str, str] = {}
        self._settings: dict[str, str] = {}
        self._guardian: subprocess.Popen[bytes] | None = None
        self._log = home / "server.log"

    def __enter__(self) -> "Server":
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
                if launcher.is_launcher(self.program):
                    self._require_our_store()
                return
            if not re.search(_PORT_TAKEN, self.log()):
                break
        if launcher.is_launcher(self.program):
            self._explain_command()
        hung = self.runs_with(settings)
        words = self.last_words() or ("it gave no answer" if hung else "it said nothing")
        self.stop()
        raise TrialFailed(Status.CRASHED, f"`{self.program} serve` didn't start: {words}")

    def stop(self) -> None:
        """Returns once the runners, and with them their memory, are gone."""
        guardian, family = self._guardian, self._family()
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
        if launcher.is_launcher(self.program):
            self._require_gone()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Within the block, a server that hangs is ended, and its failure says so."""
        before, self._working = self._working, True
        try:
            yield
        except TrialFailed as failure:
            self.deadline.cap()
            if not (self._watchdog and self._watchdog.found_hung):
                raise
            reason = f"the server hung: it did no work for {STILL_SECONDS:g} s"
            raise TrialFailed(Status.TIMED_OUT, reason) from failure
        finally:
            self._working = before

    def processes(self) -> list[psutil.Process]:
        found = self._family()
        if found and launcher.is_launcher(self.program):
            # A container's runner is no child of ours, but it names a blob in our store.
            for process in psutil.process_iter(["cmdline"]):
                if str(self.store / "blobs") in " ".join(process.info["cmdline"] or []):
                    with suppress(psutil.Error):
                        found += [psutil.Process(process.ppid()), process]
        return list(dict.fromkeys(found))

    def _family(self) -> list[psutil.Process]:
        if (guardian := self._guardian) and guardian.poll() is None:
            with suppress(psutil.Error):
                return psutil.Process(guardian.pid).children(recursive=True)
        return []

    def resident_bytes(self) -> int:
        total = 0
        for process in self.processes():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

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
        self._settings, self._devices = dict(settings), None
        ours = {
            **settings,
            "OLLAMA_HOST": address,
            "OLLAMA_MODELS": str(self.store),
            "OLLAMA_NOPRUNE": "1",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            PRIVATE_MARK: "1",
        }
        if launcher.is_launcher(self.program):
            # Made here, or a container's root would own them and we could add nothing.
            for folder in ("blobs", "manifests"):
                (self.store / folder).mkdir(parents=True, exist_ok=True)
            line, self.environment = launcher.prepare(self.program, ours, self.home)
            command = [line]
        else:
            command = [str(self.program), "serve"]
            self.environment = {
                **self._inherited,
                **ours,
                **dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP"), str(self.home)),
            }
        with self._log.open("wb") as log:
            guardian = guarded(command, env=self.environment, stdout=log, stderr=log)
        self._guardian = guardian
        if not launcher.is_launcher(self.program):  # a container's work may be out of sight
            watched = lambda: self._working, self._family, lambda: _dismiss(guardian)
            self._watchdog = Watchdog(self.deadline, *watched)
        self.client = Client(f"http://{address}", self.deadline)

    def _wait_until_ready(self) -> bool:
        deadline = time.monotonic() + START_SECONDS
        while self.runs_with(self._settings) and time.monotonic() < deadline:
            with suppress(TrialFailed):
                if self._has_port():
                    self.version = self.client.version()
                    return True
            time.sleep(self.deadline.cap(0.02))
        return False

    def _has_port(self) -> bool:
        """Another program may have taken it first, and must get none of our requests."""
        address = self.environment["OLLAMA_HOST"]
        listening = read_history(self._log_start()).events.last(Listening)
        if launcher.is_launcher(self.program) or (listening and listening.address == address):
            return True
        for process in self._family():
            try:
                open_ports = (c for c in process.net_connections("tcp4") if not c.raddr)
                if any(address.endswith(f":{connection.laddr.port}") for connection in open_ports):
                    return True
            except psutil.Error as error:
                return isinstance(error, psutil.AccessDenied)
        return False

    def _require_our_store(self) -> None:
        """Or the models that we build and pull would land in the user's own."""
        store, marker = Store(self.store), Name(DEFAULT_REGISTRY, "scratch", "marker", "latest")
        store.link(marker, Model("", {}, []))
        try:
            names = [entry["name"] for entry in self.client.models()]
        finally:
            store.manifest(marker).unlink()
        if str(marker) not in names:
            raise BadInput(
                "The server of --serve-command doesn't use the store that OLLAMA_MODELS names. "
                "Pass it the variables in {env_file}, and mount {cache} at the same path."
            )

    def _explain_command(self) -> None:
        """A server that never worked is the command's fault; a later one, the settings'."""
        words = self.last_words() or self.log().strip()[-200:] or "it said nothing"
        self.stop()
        if self.version:
            raise TrialFailed(Status.CRASHED, f"--serve-command gave no server: {words}")
        raise TunerError(
            f"--serve-command gave no server: {words}\nIt must run `ollama serve` in the "
            "foreground, listening on {port} of 127.0.0.1."
        )

    def _require_gone(self) -> None:
        address = self.environment["OLLAMA_HOST"]
        deadline = time.monotonic() + LINGER_SECONDS
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))):
                    return
            time.sleep(0.05)
        raise TunerError(
            f"The server at {address} still runs, though --serve-command has ended. Stop it, "
            "and have the command stay in the foreground and pass SIGTERM on."
        )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _dismiss(guardian: "subprocess.Popen[bytes]") -> None:
    assert guardian.stdin
    guardian.stdin.close()
