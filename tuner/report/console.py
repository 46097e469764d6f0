"""Progress on standard error: a live line at a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

from rich.console import Console
from rich.live import Live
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


class ConsoleProgress(Progress):
    """A context manager."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._text, self._done, self._total, self._ends = "", 0, 0, 0.0
        self._started = self._printed = time.monotonic()
        # Once a second, because the tuner shares the processors with what it times.
        self._live = Live(
            console=self._console,
            get_renderable=self._line,
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> "ConsoleProgress":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live.is_started:
            self._live.stop()

    def note(self, text: str) -> None:
        self._console.print(text)

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("Warning: ", "bold yellow"), text))

    def stage(self, text: str, done: int = 0, total: int | None = None, left: float = 0) -> None:
        now = time.monotonic()
        new = text.split()[:3] != self._text.split()[:3] or not total
        self._text, self._done, self._total = text, done, total or 0
        self._ends = now + left if left else 0
        if not self._live.is_started and (new or now - self._printed > PLAIN_STAGE_SECONDS):
            self._printed = now
            self._console.print(self._line().plain)

    def ask(self, question: str) -> bool:
        if not (self._live.is_started and sys.stdin.isatty()):
            return False
        self._live.stop()
        try:
            return self._console.input(Text(f"{question} [y/N] ")).strip().lower() in ("y", "yes")
        except EOFError:
            return False
        finally:
            self._live.start()

    @contextmanager
    def download(self, what: str, size: int) -> Iterator[Callable[[int], None]]:
        self.note(f"Downloading {what}: {show_bytes(size)}.")
        megabytes = max(round(size / 1e6), 1)
        yield lambda arrived: self.stage("Downloading, in MB", round(arrived / 1e6), megabytes)

    def _line(self) -> Text:
        line, now = Text(self._text, no_wrap=True, overflow="ellipsis"), time.monotonic()
        if self._total and self._live.is_started:
            filled = min(BAR_WIDTH * self._done // self._total, BAR_WIDTH)
            line.append("  " + "━" * filled, "green").append("─" * (BAR_WIDTH - filled), "dim")
        if self._total:
            line.append(f"  {self._done}/{self._total}")
        if self._ends:
            line.append(f"  about {show_seconds(max(self._ends - now, 10))} left", "dim")
        return line
