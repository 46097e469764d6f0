"""Someone at this machine, with `tune` installed and awkward names for their folders."""

import json
import locale
import os
import shutil
import socket
import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import standin

TUNE = shutil.which("tune", path=sysconfig.get_path("scripts"))
AWKWARD = "Zoë's 模型 (1) & 100%"
PROMPT = "Explain the following code:\n\n" + "def twice(n):\n    return 2 * n\n\n" * 40
PATIENCE_SECONDS = 180
_MARK = "TUNER_TEST_USER"


class User:
    def __init__(self, folder):
        self.folder = folder / AWKWARD
        (self.folder / "temp").mkdir(parents=True)
        (self.folder / "prompt é.txt").write_text(PROMPT)
        self.store = standin.stock(self.folder / "models", "llama3.1:8b", "q4_K_M")
        self.standin = self.folder / "stand-in"
        self.program = standin.install(self.standin, "8gb", standin.NEW, speed=100)
        self.variables = {n: v for n, v in os.environ.items() if not n.startswith("OLLAMA_")} | {
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder / "temp")),
            **dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(self.folder)),
            "OLLAMA_HOST": "127.0.0.1:1",
            "OLLAMA_MODELS": str(self.store),
            "TUNER_CACHE": str(self.folder / "cache"),
            "STANDIN_RUNNER": "1",
            "COLUMNS": "200",
            _MARK: str(self.folder),
        }

    def study(self, *more):
        """The arguments for one on the stand-in."""
        call = "--model", "llama3.1:8b", "--prompt-file", "prompt é.txt", "--answer-tokens", 16
        return [*call, "--ollama", self.program, *more]

    def start(self, *arguments, through=(), **options):
        command = [*map(str, [*through, TUNE, *arguments])]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, env=self.variables, **pipes | options)

    def tune(self, *arguments, status=0):
        """What it prints, and what it says on standard error."""
        return ended(self.start(*arguments), status)

    def json(self, *arguments):
        return json.loads(self.tune(*arguments, "--json")[0])

    def processes(self):
        """All that were started with this user's variables, whoever their parent is by now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == str(self.folder):
                    found.append(process)
        return found

    def require_none_left(self):
        with suppress(AssertionError):
            wait_until(lambda: not self.processes(), seconds=20)
        assert list(map(command_of, self.processes())) == []

    def python_of(self, started):
        """On Windows, `tune.exe` only launches the process that does the work."""
        family = [psutil.Process(started.pid), *psutil.Process(started.pid).children(True)]
        return [process for process in family if "--model" in command_of(process)][-1]


def command_of(process):
    with suppress(psutil.Error, OSError):  # it may be ending
        return " ".join(process.cmdline())
    return ""


def ended(process, status=0):
    outputs = process.communicate(timeout=PATIENCE_SECONDS)
    texts = [data.decode(locale.getencoding(), "replace") for data in outputs]
    assert "Traceback" not in texts[1] and process.returncode == status, "\n".join(texts)
    return texts


def wait_until(condition, seconds=PATIENCE_SECONDS):
    patience = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < patience, "it never came to that"
        time.sleep(0.1)


def read_until(process, words):
    for line in process.stderr:
        if words.encode() in line:
            return
    raise AssertionError(f"it ended before it said {words!r}")


def is_listening(host):
    name, port = host.split(":")
    with socket.socket() as probe:
        return not probe.connect_ex((name, int(port)))


def files_in(folder):
    return {path: path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}
