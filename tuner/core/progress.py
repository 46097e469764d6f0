"""How a job tells what it is doing. This base class tells no one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    def note(self, text: str) -> None:
        """A line that stays on the screen."""

    def warn(self, text: str) -> None:
        """A line that the user should not miss."""

    def stage(self, text: str, done: int = 0, total: int | None = None, left: float = 0) -> None:
        """What is going on now, with the seconds that it is expected to take yet."""

    def ask(self, question: str) -> bool:
        """True only for a yes from someone at a terminal."""
        return False

    @contextmanager
    def download(self, what: str, size: int) -> Iterator[Callable[[int], None]]:
        """Announce a download, and yield a function to call with the bytes that have arrived."""
        yield lambda arrived: None
