"""Progress on standard error: a live line at a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from rich.console import Console
from rich.progress import BarColumn, ProgressColumn, Task, TextColumn
from rich.progress import Progress as RichProgress
from rich.table import Column
from rich.text import Text

from tuner.core.progress import Progress
from tuner.core.units import show_bytes, show_seconds

BAR_WIDTH = 16
PLAIN_STAGE_SECONDS = 30  # how often a log gets a line for a stage that is going on


class _Stubborn:
    """Standard error. A study doesn't end because its terminal has closed, or its log is full."""

    def __getattr__(self, name: str) -> object:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            sys.stderr.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            sys.stderr.flush()


def console(*, stderr: bool = False) -> Console:
    file = cast(IO[str], _Stubborn()) if stderr else None
    # Users' names and Ollama's messages are text, whatever brackets and colons they hold.
    return Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _count(task: Task) -> str:
    return f"{task.completed}/{task.total}" if task.total else ""


def _time_left(task: Task) -> str:
    if not (ends := task.fields["ends"]):
        return ""
    return f"about {show_seconds(max(ends - time.monotonic(), 10))} left"


class _Figures(ProgressColumn):
    """The time left is the job's own estimate: its steps are too uneven for rich's."""

    def render(self, task: Task) -> Text:
        parts = [Text(_count(task)), Text(_time_left(task), "dim")]
        return Text("  ").join(part for part in parts if part)


class ConsoleProgress(Progress):
    """A context manager."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._printed = time.monotonic()
        self._text = TextColumn(
            "{task.description}",
            markup=False,
            table_column=Column(no_wrap=True, overflow="ellipsis"),
        )
        self._bar = BarColumn(BAR_WIDTH, complete_style="green", finished_style="green")
        self._figures = _Figures(Column(no_wrap=True))
        self._display = RichProgress(
            self._text,
            console=self._console,
            refresh_per_second=1,  # the tuner shares the processors with what it times
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._display.add_task("", total=0, ends=0)
        (self._task,) = self._display.tasks

    def __enter__(self) -> "ConsoleProgress":
        if self._console.is_interactive:
            self._display.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_live:
            self._display.stop()

    @property
    def _is_live(self) -> bool:
        return self._display.live.is_started

    def note(self, text: str) -> None:
        self._console.print(text)

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("Warning: ", "bold yellow"), text))

    def stage(self, text: str, done: int = 0, total: int | None = None, left: float = 0) -> None:
        now = time.monotonic()
        new = text.split()[:3] != self._task.description.split()[:3] or not total
        # One task serves every stage, as adding or resetting one would redraw the line at once.
        self._display.update(
            self._task.id,
            description=text,
            completed=done,
            total=total or 0,
            ends=now + left if left else 0,
        )
        bar = [self._bar] if total else []
        self._display.columns = (self._text, *bar, self._figures)
        if not self._is_live and (new or now - self._printed > PLAIN_STAGE_SECONDS):
            self._printed = now
            figures = self._figures.render(self._task).plain
            self._console.print(f"{text}  {figures}" if figures else text)

    @property
    def can_ask(self) -> bool:
        return self._is_live and sys.stdin.isatty()

    def ask(self, question: str) -> bool:
        if not self.can_ask:
            return False
        self._display.stop()
        try:
            return self._console.input(Text(f"{question} [y/N] ")).strip().lower() in ("y", "yes")
        except EOFError:
            return False
        finally:
            self._display.start()

    @contextmanager
    def download(self, what: str, size: int) -> Iterator[Callable[[int], None]]:
        self.note(f"Downloading {what}: {show_bytes(size)}.")
        megabytes = max(round(size / 1e6), 1)
        yield lambda arrived: self.stage("Downloading, in MB", round(arrived / 1e6), megabytes)
