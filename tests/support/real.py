"""Real Ollama releases and a real model, fetched once and kept between test runs."""

import functools
import hashlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import filelock
import httpx
import platformdirs
import pytest

from tests.support import thin
from tests.support.forked import Run
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.core.sizing import LLAMA_SERVER
from tuner.models import demo_model
from tuner.ollama import conda
from tuner.ollama.capabilities import usual_engine
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store

DOWNLOADS = platformdirs.user_cache_path("ollama-tuner-tests")
PACKAGED = "0.24.0"  # conda-forge's newest
CHOSEN = os.environ.get("TUNER_TEST_OLLAMA")  # any `ollama` program, in its place
TINY_BATCH = 2 if CHOSEN else 1  # which crashes llama-server
RELEASES = [*(pytest.param(v, marks=pytest.mark.older) for v in ("0.5.12", "0.12.11")), None]
PROMPT = "Explain the following code:\n\n" + "".join(
    f"def scale_{n}(values):\n    return [value * {n} for value in values]\n\n" for n in range(6)
)
SHORT_PROMPT = PROMPT[: PROMPT.index("def scale_4")]


def long_call(model, tokens):
    """Its format keeps any model from stopping sooner."""
    endless = {"type": "array", "items": {"type": "boolean"}, "minItems": 1500}
    return {"model": model, "prompt": "Hi", "format": endless, "options": {"num_predict": tokens}}


def program(version=None):
    """The Ollama under test, unless a release is named."""
    if CHOSEN and not version:
        assert Path(CHOSEN).is_absolute(), "TUNER_TEST_OLLAMA must be a program's whole path"
        return Path(CHOSEN)
    version = version or PACKAGED
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(DOWNLOADS / "lock"):
        return conda.install(f"ollama =={version} cpu*", DOWNLOADS / version, Progress())


@functools.cache
def release():
    """Of the Ollama under test. With no server to ask, it names its own."""
    said = subprocess.run([program(), "--version"], capture_output=True, text=True).stdout
    return said.split()[-1]


def runs_llama_server():
    return usual_engine(release()) == LLAMA_SERVER


def safetensors():
    folder = DOWNLOADS / "weights"
    with filelock.FileLock(DOWNLOADS / "lock"):
        failures = []
        for repository in [] if folder.exists() else demo_model.REPOSITORIES:
            try:
                demo_model.download(repository, DOWNLOADS / "partial", Progress())
            except (OSError, httpx.HTTPError) as error:
                failures.append(error)
                continue
            return (DOWNLOADS / "partial").rename(folder)
        assert folder.exists(), f"no model could be fetched: {failures}"
    return folder


def kept(name, make):
    """What `make` writes at the path that it is given, made once for all of pytest's processes."""
    recipe = inspect.getsource(thin) + inspect.getsource(gguf) + PACKAGED
    folder = DOWNLOADS / f"made-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / f"{name}.lock"):
        if not (folder / name).exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                make(Path(scratch, name))
                Path(scratch, name).rename(folder / name)
    return folder / name


def whole_gguf():
    return kept("whole.gguf", lambda target: gguf(safetensors(), target))


def gguf(weights, target, kind=None):
    """By conda-forge's Ollama, since the newest neither converts to GGUF nor quantizes it."""
    with (
        tempfile.TemporaryDirectory() as folder,
        users_server(Path(folder, "store"), Path(folder, "home"), version=PACKAGED) as server,
    ):
        server.create("made", f'FROM "{weights}"', *(["--quantize", kind] if kind else []))
        return Path(shutil.move(Store(server.store).find("made").weights.path, target))


def tokens_read(log):
    """For each call, its prompt's tokens from the cache and in all. 0.24 needs OLLAMA_DEBUG."""
    older = re.findall(r"loading cache slot.* prompt=(\d+) used=(\d+)", log)
    newer = re.findall(r"task.n_tokens = (\d+)\n(?:.*\n)*?.*cached n_tokens = (\d+)", log)
    return [(int(cached), int(whole)) for whole, cached in older or newer]


class UsersServer:
    """An Ollama that stands for the user's own, driven through its command line."""

    def __init__(self, server):
        self.server, self.store = server, server.store
        self.host = server.environment["OLLAMA_HOST"]
        self.http = httpx.Client(base_url=f"http://{self.host}", timeout=120, trust_env=False)

    def run(self, *arguments):
        command = [self.server.program, *map(str, arguments)]
        ended = subprocess.run(command, env=self.server.environment, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    def create(self, name, modelfile, *flags):
        path = self.server.home / "Modelfile"
        path.write_text(modelfile, encoding="utf-8")
        self.run("create", name, "-f", path, *flags)

    def settle(self, *names):
        """The newest Ollama itself writes in its store as it first lists or loads a model."""
        if CHOSEN:
            for name in names:
                self.post("/api/generate", model=name)
                self.post("/api/generate", model=name, keep_alive=0)
            self.http.get("/api/tags")

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()


@contextmanager
def users_server(store, home, settings=None, version=None):
    with ServerProcess(LocalLauncher(program(version)), store, home, Deadline()) as server:
        server.start(settings or {})
        users = UsersServer(server)
        with users.http:
            yield users


def copy_store(store, target):
    return Path(shutil.copytree(store, target))


def snapshot(folder):
    return {str(p): (p.lstat().st_size, p.lstat().st_mtime_ns) for p in folder.rglob("*")}


def command(*arguments):
    return [sys.executable, "-m", "tuner", *map(str, arguments)]


def cli(*arguments, status=0, stdin="", through=(), idle=False):
    """Run `tune` as a user would."""
    if not (stdin or through or "STANDIN_GPUS" in os.environ):  # these need a program of its own
        printed, said = Run(*arguments, idle=idle).ended(status).texts
        return subprocess.CompletedProcess(arguments, status, printed, said)
    whole = [*through, *command(*arguments)]
    ended = subprocess.run(whole, input=stdin, capture_output=True, text=True)
    assert "Traceback" not in ended.stderr, ended.stderr
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)
