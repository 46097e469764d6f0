"""`--workers`: further processes that search beside this one, each on GPUs of its own."""

import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from tuner.commands.options import Options
from tuner.core.progress import Progress
from tuner.system.processes import apart
from tuner.workload.workload import Workload

LEAVING_SECONDS = 3


@contextmanager
def further_workers(options: Options, workload: Workload, progress: Progress) -> Iterator[None]:
    options, started = replace(options, pull=False), []  # the first worker does any pulling
    try:
        for place in range(1, options.workers):
            started.append(_Child(pickle.dumps((options, workload, place)), place, progress))
        yield
    finally:
        for child in started:
            child.dismiss()
        patience = time.monotonic() + LEAVING_SECONDS
        for child in started:
            child.wait_until(patience)


class _Child:
    """It ends when its standard input closes, and so also if this process is killed."""

    def __init__(self, orders: bytes, place: int, progress: Progress) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tuner.commands.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **apart(),
        )
        self._name, self._progress, self._dismissed = f"Worker {place + 1}", progress, False
        self._talk = threading.Thread(target=self._brief_and_listen, args=[orders], daemon=True)
        self._talk.start()

    def dismiss(self) -> None:
        assert self._process.stdin
        self._dismissed = True
        with suppress(OSError):
            self._process.stdin.close()

    def wait_until(self, moment: float) -> None:
        self._talk.join(max(moment - time.monotonic(), 0))
        self._process.kill()
        self._process.wait()

    def _brief_and_listen(self, orders: bytes) -> None:
        process = self._process
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):
            process.stdin.write(orders)  # on a command line, everyone could read a password
            process.stdin.flush()
        with process.stdout as output:
            said = output.read().decode(errors="replace").strip()
        if process.wait() and not self._dismissed:
            self._progress.warn(f"{self._name} has ended, and the others go on. {said}".strip())
