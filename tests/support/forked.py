"""`tune` in a process of its own, without the second that importing it takes."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tuner.cli import main
from tuner.core.outcome import Timing
from tuner.hardware import cpu
from tuner.ollama import client

PATIENCE_SECONDS = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *(__name__, "pytest", "tuner.commands.tune", "tuner.cli.show", "tuner.report.page"),
        # These are imported on first use, which would cost every run a second.
        *("alembic.command", "optuna.storages._rdb.models", "sqlalchemy.dialects.sqlite"),
        *("httpcore", "matplotlib.backends.backend_svg"),
    ]
)


class Run:
    """`prepare` is called in the new process first.

    An `idle` run is shown a machine on which no other program runs.
    A `steady` one times calls by the stand-in's account, so that other tests can run beside it.
    """

    def __init__(self, *arguments, prepare=None, idle=True, steady=False, **variables):
        self.texts = ["", ""]
        pipes = [_context.Pipe(duplex=False) for _ in self.texts]
        setting = (
            list(map(str, arguments)),
            os.environ | variables,
            Path.cwd(),
            prepare,
            idle,
            steady,
        )
        self.process = _context.Process(target=_tune, args=(*setting, [end for _, end in pipes]))
        self.process.start()
        self.readers = []
        for place, (ours, theirs) in enumerate(pipes):
            theirs.close()
            self.readers.append(threading.Thread(target=self._read, args=(place, ours)))
            self.readers[-1].start()

    @property
    def said(self):
        return self.texts[1]

    @property
    def result(self):
        return json.loads(self.texts[0])

    def until(self, condition):
        patience = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self.process.is_alive() and time.monotonic() < patience, self.said
            time.sleep(0.005)

    def send(self, number):
        os.kill(self.process.pid, number)

    def ended(self, *statuses):
        self.process.join(PATIENCE_SECONDS)
        self.process.kill()
        for reader in self.readers:
            reader.join()
        assert "Traceback" not in self.said, self.said
        assert self.process.exitcode in (statuses or [0]), self.said
        return self

    def _read(self, place, pipe):
        with pipe:
            while block := os.read(pipe.fileno(), 65536):
                self.texts[place] += block.decode(errors="replace")


def left_running(folder, seconds=5):
    """The processes that still name this folder, in their command or their environment."""

    def found():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                own = process.pid == os.getpid() or "multiprocessing" in str(process.cmdline())
                if not own and str(folder) in f"{process.cmdline()} {process.environ()}":
                    yield process.cmdline()

    patience = time.monotonic() + seconds
    while (alive := list(found())) and time.monotonic() < patience:
        time.sleep(0.02)
    return alive


def set_existing(owner, **values):
    """Plain assignment would go on passing, and change nothing, after a name is renamed."""
    for name, value in values.items():
        assert hasattr(owner, name), f"{owner.__name__} has no {name}"
        setattr(owner, name, value)


def _by_the_servers_account(last, arrivals):
    """Much longer than it took, so that no deadline comes near."""
    prompt, answer = last["prompt_eval_duration"] / 1e6 + 5, last["eval_duration"] / 1e6 * 5
    return Timing(prompt, prompt + answer, last["prompt_eval_count"], last["eval_count"])


def _tune(arguments, variables, folder, prepare, idle, steady, pipes):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    tempfile.tempdir = None
    for number, pipe in enumerate(pipes, 1):
        os.dup2(pipe.fileno(), number)
        pipe.close()
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a test run in the background ignores both
    if idle:
        set_existing(cpu, busy_seconds=lambda: (0, 1))
    if steady:
        set_existing(client, _timing=_by_the_servers_account)
    if prepare:
        prepare()
    sys.argv = ["tune", *arguments]
    main(arguments)
