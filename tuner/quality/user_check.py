"""The user's own test of an answer."""

import json
import os
import re
import tempfile
from pathlib import Path

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.quality.answers import Answer
from tuner.system.processes import run_guarded
from tuner.workload.request import Request

CHECK_SECONDS = 600
_CANNOT_RUN = (126, 127, 9009)  # what sh and cmd.exe give for a command that they can't start


def run_check(command: str, request: Request, answer: Answer, deadline: Deadline) -> str:
    """Why the answer fails, or nothing. The command's last words are in it, and may quote it."""
    known = {} if request.expected is None else {"expected": request.expected}
    line = re.search(r"\d+", request.place)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "request.json")
        file.write_text(json.dumps(request.body() | known), encoding="utf-8")
        variables = os.environ | {
            "TUNER_REQUEST": str(file),
            "TUNER_REQUEST_SOURCE": f"{request.file or request.source}:{line[0] if line else 1}",
        }
        seconds = deadline.cap(CHECK_SECONDS)
        status, said = run_guarded([command], answer.text.encode(), seconds, env=variables)
    if status is None:
        deadline.cap()
        return f"your check didn't end within {CHECK_SECONDS} s"
    if status in _CANNOT_RUN:
        raise BadInput(f"The shell can't run your check: {said.strip()[-200:]}\nCorrect --check.")
    words = "".join(f": {line[-200:]}" for line in said.strip().splitlines()[-1:])
    return f"your check ended with status {status}{words}" if status else ""
