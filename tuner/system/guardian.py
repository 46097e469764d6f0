"""Runs a command, and ends it with all its children when standard input closes.

The tuner holds the other end of that pipe, so this works however the tuner dies. Ollama's
runners would otherwise outlive a killed server and keep their memory. It runs as a script
and imports only the standard library.

The first argument is the number of bytes of standard input that are meant for the command.
A single further argument is a line for the shell. That is asked to end before it is killed,
because a killed `docker run` leaves its container running.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 4


def main(fed: int, command: list[str]) -> int:
    shell, text = len(command) == 1, b""
    while len(text) < fed and (block := os.read(0, fed - len(text))):
        text += block
    end_children_with_us()
    # All that the shell starts inherits one end, so the other shows when the last has ended.
    all_ended, held = os.pipe()
    child = subprocess.Popen(
        command[0] if shell else command,
        shell=shell,
        stdin=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=_end_with_guardian if sys.platform == "linux" else None,
        pass_fds=[held] if shell and sys.platform != "win32" else [],
    )
    os.close(held)
    asked = threading.Lock()

    def end_all(*_: object) -> None:
        if sys.platform == "win32":
            child.kill()
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if shell:
                if asked.acquire(blocking=False):
                    os.killpg(child.pid, signal.SIGTERM)
                select.select([all_ended], [], [], GRACE_SECONDS)
            os.killpg(child.pid, signal.SIGKILL)

    def end_with_parent() -> None:
        while os.read(0, 1):
            pass
        end_all()

    signal.signal(signal.SIGTERM, end_all)
    threading.Thread(target=end_with_parent, daemon=True).start()
    child.communicate(text)
    end_all()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _end_with_guardian() -> None:
    """In case that is itself killed. On SIGTERM, Ollama ends its runners."""
    import ctypes

    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


def end_children_with_us() -> None:
    """Windows has no process groups to kill, but ends a job when its last handle closes."""
    if sys.platform == "win32":
        import ctypes
        import struct

        kernel, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = handle
        job = handle(kernel.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION (class 9), with KILL_ON_JOB_CLOSE as its only flag.
        limits = struct.pack("qqI NNINII 6Q 4N", 0, 0, 0x2000, *[0] * 16)
        kernel.SetInformationJobObject(job, 9, limits, len(limits))
        kernel.AssignProcessToJobObject(job, handle(kernel.GetCurrentProcess()))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
