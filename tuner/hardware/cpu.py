"""The processors that this process may use, quotas and affinity included."""

import math
import platform
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


def name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def allowed() -> list[int]:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        return process.cpu_affinity()
    return list(range(psutil.cpu_count() or 1))


def quota(pid: int | str = "self") -> tuple[float, Path] | None:
    """The tightest cgroup limit above a process, in processors, and the group that sets it."""
    limits = []
    for line in _read(Path(f"/proc/{pid}/cgroup")).splitlines():
        if line.startswith("0::"):
            own = Path(line.removeprefix("0::").lstrip("/"))
            for group in (own, *own.parents):
                share, _, period = _read(CGROUP_ROOT / group / "cpu.max").partition(" ")
                if share.isdecimal():
                    limits.append((int(share) / int(period), CGROUP_ROOT / group))
    return min(limits, default=None)


def threads() -> int:
    limit = quota()
    return min(len(allowed()), max(math.floor(limit[0]), 1)) if limit else len(allowed())


def cores() -> int:
    return min(psutil.cpu_count(logical=False) or threads(), threads())


def busy_seconds() -> tuple[float, float]:
    """Processor time used so far by all who compete with us, and the processors we share."""
    processors = allowed()
    limit = quota()
    if limit and limit[0] < len(processors):
        # In a container the host's other work is no competition, but the group's own is.
        usage = dict(line.split() for line in _read(limit[1] / "cpu.stat").splitlines())
        return int(usage.get("usage_usec", 0)) / 1e6, limit[0]
    times = psutil.cpu_times(percpu=True)
    ours = [times[index] for index in processors if index < len(times)] or times
    return sum(t.user + t.system + getattr(t, "nice", 0) for t in ours), len(ours)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
