import os
import subprocess

import filelock
import pytest
from click.testing import CliRunner

from tests.support import real
from tuner.cli import main
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.models.builder import ModelBuilder
from tuner.models.resolve import resolve_model
from tuner.ollama import conda
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.store import Store


class Heard(Progress):
    def __init__(self):
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def tune():
    """Runs the command in this process, which saves a second each time."""

    def run(*arguments, status=0, stdin=None):
        arguments = list(map(str, arguments))
        ended = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        assert ended.exit_code == status, ended.output
        return ended

    return run


@pytest.fixture(scope="session")
def conda_prefix():
    def fetch(package):
        real.DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(real.DOWNLOADS / "lock"):
            conda.install(package, real.DOWNLOADS / package, Progress())
        return real.DOWNLOADS / package

    return fetch


@pytest.fixture
def powershell(conda_prefix):
    """Runs a command, and gives what it prints."""
    settings = {
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
        "POWERSHELL_UPDATECHECK": "Off",
        "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
    }
    program = conda_prefix("powershell") / "bin" / "pwsh"

    def run(command):
        words = [program, "-NoProfile", "-Command", command]
        return subprocess.check_output(words, env=os.environ | settings, text=True)

    return run


@pytest.fixture(scope="package")
def server(stocked_store, thin_gguf, tmp_path_factory):
    """The user's running server, with smol:f16 and a q8_0 variant of it."""
    store = real.copy_store(stocked_store, tmp_path_factory.mktemp("served") / "models")
    with real.users_server(store, tmp_path_factory.mktemp("home")) as running:
        running.create("smol:q8_0", f"FROM {thin_gguf('q8_0')}")
        yield running


@pytest.fixture
def read(server, ollama, heard, tmp_path):
    """Gives the model that the tuner makes of a --model argument."""
    builder = ModelBuilder(LocalLauncher(ollama), tmp_path, heard, Deadline())
    return lambda source: resolve_model(source, Store(server.store, users=True), builder)
