"""A PostgreSQL server of the tests' own: the system's programs, or else conda-forge's."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import filelock

from tests.support.real import DOWNLOADS
from tuner.core.progress import Progress
from tuner.ollama import conda
from tuner.ollama.process import free_port

PASSWORD = "correct-horse"
NOBODY = 65534


def programs():
    on_path = shutil.which("pg_ctl")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    if found:
        return found[-1].resolve().parent
    # PostgreSQL won't run as root, and no other account can enter root's cache.
    parent = Path("/tmp/ollama-tuner-tests") if os.getuid() == 0 else DOWNLOADS
    parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(parent / "lock"):
        return conda.install("postgresql", parent / "postgresql", Progress()).parent


class Postgres:
    def __init__(self, folder):
        self.folder, self.programs, self.port = folder, programs(), free_port()
        self.account = {"user": NOBODY, "group": NOBODY} if os.getuid() == 0 else {}
        (folder / "password").write_text(PASSWORD)
        if self.account:
            os.chown(folder, NOBODY, NOBODY)
        self._run("initdb", "-D", "data", "-U", "tuner", "-A", "md5", "--pwfile=password", "-N")

    @property
    def url(self):
        return f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k ''"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def crash(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def _run(self, name, *arguments):
        options = {"cwd": self.folder, "capture_output": True, "text": True} | self.account
        options["env"] = {"PATH": os.environ["PATH"]}
        ended = subprocess.run([self.programs / name, *arguments], **options)
        assert ended.returncode == 0, ended.stdout + ended.stderr


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.crash()
