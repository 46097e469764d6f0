"""The program that `--workers` starts. It adds trials and rounds to the first worker's study."""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress

from tuner.commands.tune import assist
from tuner.core.errors import TunerError
from tuner.system.signals import treat_all_as_ctrl_c


def main() -> None:
    def end_with_parent(pipe: int) -> None:
        while os.read(pipe, 1):
            pass
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)  # there `os.kill` runs no handler
        else:
            os.kill(os.getpid(), signal.SIGTERM)

    treat_all_as_ctrl_c()
    with suppress(KeyboardInterrupt, EOFError):
        options, workload, place = pickle.load(sys.stdin.buffer)
        # On Windows, loading a library hangs while another thread reads standard input.
        pipe = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        threading.Thread(target=end_with_parent, args=[pipe], daemon=True).start()
        try:
            assist(options, workload, place)
        except TunerError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
