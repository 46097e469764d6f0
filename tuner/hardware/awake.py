"""Keeping a laptop from its idle sleep. A closed lid still sends it there."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import wakepy


@contextmanager
def awake() -> Iterator[None]:
    """A server has no desktop to ask, and doesn't sleep. The system lets go if we are killed."""
    with ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):
            stack.enter_context(wakepy.keep.running(on_fail="pass"))
        yield
