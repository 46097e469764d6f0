"""A fault that a test has laid for the stand-in. It strikes once."""

import os
import signal
import threading
from pathlib import Path

from tests.standin.library import Refused


class Cut(Exception):
    """The stream ends here."""


def lay(folder, moment, fault):
    """`moment` is start-up, load, prompt, answer or a path of the API."""
    Path(folder, "fault").write_text(f"{moment} {fault}")


def has_struck(folder):
    return Path(folder, "struck").exists()


class Faults:
    def __init__(self, folder):
        self.laid = folder / "fault"

    def reach(self, moment):
        if not moment or not self.laid.exists():
            return
        when, _, fault = self.laid.read_text().partition(" ")
        if when != moment:
            return
        self.laid.rename(self.laid.with_name("struck"))
        if fault == "server-dies":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "server-hangs":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault == "runner-hangs":
            threading.Event().wait()
        elif fault == "runner-dies":
            raise Refused(500, "model runner has unexpectedly stopped")
        raise Cut
