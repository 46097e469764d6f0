"""Main memory, within a container's limit, and what the kernel does when it runs out."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from tuner.hardware import cgroups


def total_bytes(pid: int | str = "self") -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits(pid))])


def available_bytes() -> int:
    free = [psutil.virtual_memory().available]
    for limit, group in _limits("self"):
        counts = cgroups.counters(group / "memory.stat")
        cached_files = counts.get("active_file", 0) + counts.get("inactive_file", 0)
        used = int(cgroups.read(group / "memory.current") or 0) - cached_files
        free.append(max(limit - used, 0))
    return min(free)


def oom_kills() -> int:
    """The processes that the kernel has ended for memory since it started. Only Linux tells."""
    return cgroups.counters(Path("/proc/vmstat")).get("oom_kill", 0)


def _limits(pid: int | str) -> Iterator[tuple[int, Path]]:
    for group in cgroups.above(pid):
        if (limit := cgroups.read(group / "memory.max")).isdecimal():
            yield int(limit), group
