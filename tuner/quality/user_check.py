"""The user's own test of a configuration's answers."""

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.quality.answers import Answers
from tuner.system.processes import run_guarded

CHECK_SECONDS = 600
_CANNOT_RUN = (126, 127, 9009)  # what sh and cmd.exe give for a command that they can't start


def run_check(command: str, answers: Answers, progress: Progress, config: Config) -> str:
    """Why the answers fail, or nothing. The command's output may quote them, so it isn't kept."""
    progress.stage("Running your check")
    deadline = answers.server.deadline
    for answer in answers.of(config):
        status, said = run_guarded([command], answer.text.encode(), deadline.cap(CHECK_SECONDS))
        if status is None:
            deadline.cap()
            return f"your check didn't end within {CHECK_SECONDS} s"
        if status in _CANNOT_RUN:
            raise BadInput(
                f"The shell can't run your check: {said.strip()[-200:]}\nCorrect --check."
            )
        if status:
            return f"your check ended with status {status}"
    return ""
