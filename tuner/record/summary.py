"""What a recording came to. Its fields are the keys of `tune record --json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    file: str | None  # None if nothing was recorded
    private: bool
    host: str
    requests: int
    routes: dict[str, int]
    skipped: int  # passed on, but their bodies are no JSON objects
    lost: int  # passed on, but they couldn't be written
    model: str | None  # the one that was asked for text most often
    tune: str | None
    diagnose: str | None
