"""Runs a command, and ends it with all its children when standard input closes.

The tuner holds the other end of that pipe, so this works however the tuner dies. Ollama's
runners would otherwise outlive a killed server and keep their memory. It runs as a script
and imports only the standard library.

A single argument is a line for the shell. That is asked to end before it is killed, because a
killed `docker run` leaves its container running.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading

GRACE_SECONDS = 20


def main(command: list[str]) -> None:
    shell = len(command) == 1
    # All that the shell starts inherits one end, so the other shows when the last has ended.
    all_ended, held = os.pipe()
    child = subprocess.Popen(
        command[0] if shell else command,
        shell=shell,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        pass_fds=[held] if shell and sys.platform != "win32" else [],
    )
    os.close(held)
    asked = threading.Lock()

    def end_all(*_: object) -> None:
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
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
    child.wait()
    end_all()


if __name__ == "__main__":
    main(sys.argv[1:])
