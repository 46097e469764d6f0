"""Runs a command, and ends it with all its children when standard input closes.

The tuner holds the other end of that pipe, so this works however the tuner dies. Ollama's
runners would otherwise outlive a killed server and keep their memory. It runs as a script
and imports only the standard library.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading


def main(command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def end_all(*_: object) -> None:
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True)
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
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
