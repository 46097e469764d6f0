"""Runs `tune`, and writes to probe.json what the tuner itself took."""

import atexit
import json
import resource
import time
from pathlib import Path

from tuner.cli import main
from tuner.measure.trial_runner import TrialRunner
from tuner.quality.guard import Guard

taken = dict.fromkeys(["sample", "sample cpu", "guard", "guard cpu"], 0.0)


def timed(owner: type, method: str, label: str) -> None:
    original = getattr(owner, method)

    def wrapper(*arguments: object, **keywords: object) -> object:
        wall, cpu = time.perf_counter(), time.process_time()
        try:
            return original(*arguments, **keywords)
        finally:
            taken[label] += time.perf_counter() - wall
            taken[f"{label} cpu"] += time.process_time() - cpu

    setattr(owner, method, wrapper)


def write() -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path("probe.json").write_text(json.dumps(taken | {"peak bytes": peak}))


if __name__ == "__main__":
    timed(TrialRunner, "_time_workload", "sample")
    timed(Guard, "examine", "guard")
    atexit.register(write)
    main()
