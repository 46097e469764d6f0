"""The groups by which Linux limits a container or a service."""

from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def above(pid: int | str) -> list[Path]:
    """A process's own group and its parents. Each of them may set a limit."""
    for line in read(Path(f"/proc/{pid}/cgroup")).splitlines():
        if line.startswith("0::"):
            own = Path(line.removeprefix("0::").lstrip("/"))
            return [ROOT / group for group in (own, *own.parents)]
    return []


def counters(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, read(path).splitlines())}


def read(path: Path) -> str:
    """Empty on another system, or for a controller that is off."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
