"""A private `ollama serve`: its own port, store and home, and no life beyond ours."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.outcome import Status, TrialFailed
from tuner.ollama import launcher
from tuner.ollama.client import Client
from tuner.ollama.installation import PRIVATE_MARK
from tuner.ollama.logs import last_words
from tuner.ollama.model import DEFAULT_REGISTRY, Model, Name
from tuner.ollama.store import Store

START_SECONDS = 120  # finding several GPUs can take a minute
LINGER_SECONDS = 5  # for a container to close its port once its command has ended
# What any program needs to run and to reach a registry. Nothing else is inherited.
SYSTEM_VARIABLES = {
    *("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "USER", "SSL_CERT_FILE"),
    *("SSL_CERT_DIR", "HTTPS_PROXY", "NO_PROXY", "SYSTEMROOT", "SYSTEMDRIVE", "WINDIR"),
    *("PATHEXT", "LOCALAPPDATA", "PROGRAMFILES", "CUDA_PATH", "HIP_PATH", "ROCM_PATH"),
}


class Server:
    def __init__(self, program: Path, store: Path, home: Path, deadline: Deadline) -> None:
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
            if not re.search("address already in use|port is already allocated", self.log()):
                break
        if launcher.is_launcher(self.program):
            self._explain_command()
        words = last_words(self.log()) or "it said nothing"
        self.stop()
        raise TrialFailed(Status.CRASHED, f"`{self.program} serve` didn't start: {words}")

    def stop(self) -> None:
        """Returns once the runners, and with them their memory, are gone."""
        guardian, family = self._guardian, self._family()
        if guardian is None:
            return
        self._guardian = None
        self.client.close()
        guardian.communicate()
        for process in family:
            with suppress(psutil.Error):
                process.kill()  # only matters if the guardian was itself killed
        deadline = time.monotonic() + 60
        while any(map(_is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if launcher.is_launcher(self.program):
            self._require_gone()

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
        if self._guardian is not None and self._guardian.poll() is None:
            with suppress(psutil.Error):
                return psutil.Process(self._guardian.pid).children(recursive=True)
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
        with self._log.open("rb") as file:
            file.seek(since)
            return file.read().decode(errors="replace")

    def _launch(self, settings: Mapping[str, str]) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.home.mkdir(parents=True, exist_ok=True)
        self._settings = dict(settings)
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
                **{n: text for n, text in os.environ.items() if n.upper() in SYSTEM_VARIABLES},
                **ours,
                **dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "TEMP", "TMP"), str(self.home)),
            }
        guardian = Path(__file__).with_name("guardian.py")
        with self._log.open("wb") as log:
            self._guardian = subprocess.Popen(
                [sys.executable, "-I", "-S", str(guardian), *command],
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.client = Client(f"http://{address}", self.deadline)

    def _wait_until_ready(self) -> bool:
        deadline = time.monotonic() + START_SECONDS
        while self.runs_with(self._settings) and time.monotonic() < deadline:
            with suppress(TrialFailed):
                self.version = self.client.version()
                return True
            time.sleep(0.02)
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
        words = last_words(log := self.log()) or log.strip()[-200:] or "it said nothing"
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


def _is_running(process: psutil.Process) -> bool:
    try:
        # A dying process is a zombie at once, but holds its memory until its last thread ends.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
