"""Progress, in a pseudo-terminal and in a log."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tuner.report.console import BAR_WIDTH, ConsoleProgress

TEXT = "[red]a[/b] :smile: {b}"


def at_a_terminal(steps, columns=100, typed=b""):
    """The lines drawn, without their colours."""
    script = (
        "import time\n"
        "from tuner.report.console import ConsoleProgress\n"
        f"with ConsoleProgress() as progress:\n    {steps}"
    )
    settings = {"TERM": "xterm", "COLUMNS": str(columns), "PYTHONUTF8": "1"}
    terminal, theirs = os.openpty()
    streams = {"stdin": theirs, "stderr": theirs}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=settings, **streams) as run:
        os.close(theirs)
        os.write(terminal, typed)
        drawn = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while block := os.read(terminal, 4096):
                drawn += block
    os.close(terminal)
    assert run.returncode == 0, drawn
    plain = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", drawn.decode())
    return [line.strip() for line in plain.splitlines() if line.strip()]


def test_a_terminal_gets_a_bar_and_users_text_as_it_is():
    line = at_a_terminal(f"progress.stage({TEXT!r}, 3, 12, left=40)")[-1]
    assert re.fullmatch(rf"{re.escape(TEXT)} [━╸╺]{{{BAR_WIDTH}}} 3/12  about \d\d s left", line)


def test_a_stage_without_a_total_has_no_bar():
    assert at_a_terminal("progress.stage('One', 1, 2); progress.stage('Two')")[-1] == "Two"


def test_a_long_stage_keeps_to_one_line():
    (line,) = at_a_terminal("progress.stage('Trying ' + 'word ' * 40, 3, 12, 40)", columns=60)
    assert len(line) <= 60 and line.startswith("Trying word") and "3/12" in line


def test_the_line_is_drawn_once_a_second():
    steps = "for n in range(100): progress.stage(f'Step {n}', n, 100); time.sleep(0.015)"
    script = f"start = time.monotonic()\n    {steps}\n    progress.note(time.monotonic() - start)"
    lines = at_a_terminal(script)
    (seconds,) = [float(line) for line in lines if not line.startswith("Step")]
    # The note draws it once more, and so does the end.
    assert 1 <= len(lines) - 3 <= seconds + 1


def test_a_question_is_answered_and_the_line_comes_back():
    lines = at_a_terminal("progress.stage(str(progress.ask('Go [on]?')))", typed=b"y\n")
    assert "Go [on]? [y/N]" in "".join(lines) and lines[-1] == "True"


def test_a_log_gets_a_plain_line_for_each_new_stage(capsys):
    with ConsoleProgress() as progress:
        progress.stage(TEXT)
        for done in range(5):
            progress.stage("Timing the trials", done, 5, left=5)
        assert not progress.ask("Go on?")
    assert capsys.readouterr().err == f"{TEXT}\nTiming the trials  0/5  about 10 s left\n"
