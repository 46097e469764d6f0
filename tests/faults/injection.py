"""Runs in the tuner's process: brings a fault about when the run reaches a stage."""

import os
import resource
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

from tests.standin import faults
from tests.support.forked import set_existing
from tuner.commands.steps import job
from tuner.confirm.rounds import Pair
from tuner.measure.traffic import Traffic
from tuner.models.builder import ModelBuilder
from tuner.ollama import process, watchdog
from tuner.ollama.process import ServerProcess
from tuner.search.search import Search
from tuner.storage import database

STANDIN, DATABASE = Path("standin"), Path("studies.db")
# Each stage's entry in the tuner, and the moment of the server's work that then comes.
STAGES = {
    "start-up": (ServerProcess, "start", "start-up"),
    "build": (ModelBuilder, "build", "/api/create"),
    "load": (Search, "_trial", "load"),
    "prompt": (Traffic, "call", "prompt"),
    "answer": (Traffic, "call", "answer"),
    "confirmation": (Pair, "_play", "answer"),
    "export": (job, "write_folder", None),
}
SERVERS = ("server-dies", "server-hangs", "runner-dies", "runner-hangs", "stream-cut")
_held = []


def inject(stage, fault, port=None):
    set_existing(process, START_SECONDS=2)
    set_existing(watchdog, STILL_SECONDS=1, IDLE_SHARE=0.2)
    set_existing(database, LOCK_SECONDS=0.1)
    owner, name, moment = STAGES[stage]
    entry = getattr(owner, name)

    def entered(*arguments, **keywords):
        if name != "call" or DATABASE.exists():  # past the baseline
            setattr(owner, name, entry)
            _bring_about(fault, moment, port)
        return entry(*arguments, **keywords)

    setattr(owner, name, entered)


def _bring_about(fault, moment, port):
    if fault in SERVERS and moment:
        return faults.lay(STANDIN, moment, fault)
    if fault in SERVERS:  # with the file written, and not yet in its place
        os.fsync = lambda _: (STANDIN / "struck").touch() or threading.Event().wait()
        return None
    (STANDIN / "struck").touch()
    if fault == "disk-full":
        sys.dont_write_bytecode = True  # Python could leave a .pyc that isn't whole.
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    elif fault == "database-locked":
        _held.append(sqlite3.connect(DATABASE))
        _held[-1].execute("BEGIN EXCLUSIVE")
    elif fault == "database-corrupt":
        # A heartbeat that is being written would put the first page back.
        with closing(sqlite3.connect(DATABASE)) as writer:
            writer.execute("BEGIN EXCLUSIVE")
            whole = DATABASE.read_bytes()
            Path("whole").write_bytes(whole)
            DATABASE.write_bytes(b"\xff" * 4096 + whole[4096:])
    elif fault == "port-taken":
        ports, free = [port], process.free_port
        process.free_port = lambda: ports.pop() if ports else free()
    return None
