"""Starting programs that never outlive the tuner."""

import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tuner.system.signals import interruptibly

UNREADABLE = psutil.Error, OSError, SystemError  # of a process; psutil raises the last on macOS


def apart() -> dict[str, Any]:
    """Popen's keywords for a child that gets no Ctrl-C of its own, so that we end it in order."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def guarded(command: Sequence[str], fed: bytes = b"", **options: Any) -> "subprocess.Popen[bytes]":
    """Closing its `stdin` ends the command and all its children. One word is a shell's line."""
    guardian = [sys.executable, "-I", "-S", str(Path(__file__).with_name("guardian.py"))]
    process = subprocess.Popen(
        [*guardian, str(len(fed)), *command], stdin=subprocess.PIPE, bufsize=0, **apart(), **options
    )
    assert process.stdin
    with suppress(OSError):  # on Windows, a closed pipe is an invalid argument
        while fed:
            fed = fed[process.stdin.write(fed) :]
    return process


def run_guarded(
    command: Sequence[str], fed: bytes, seconds: float, **options: Any
) -> tuple[int | None, str]:
    """Its exit status, or None if it took too long, and the end of its standard error."""
    said = deque[bytes](maxlen=8)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with guarded(command, fed, **pipes, **options) as process:
        errors = process.stderr
        assert process.stdin and errors
        blocks = iter(lambda: errors.read(4096), b"")
        listener = threading.Thread(target=said.extend, args=[blocks], daemon=True)
        listener.start()
        try:
            status = interruptibly(process.wait, seconds, subprocess.TimeoutExpired)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.stdin.close()
            process.wait()
            listener.join(1)
    return status, b"".join(said).decode(errors="replace")


def output_of(*command: str, errors: bool = False) -> str:
    """What a system's tool prints at once. Empty where it is missing, or fails."""
    try:
        ended = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if errors else subprocess.DEVNULL,
            timeout=5,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if ended.returncode else ended.stdout.decode(errors="replace")


def is_running(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        # A dying process is a zombie at once, but holds its memory until its last thread ends.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)
