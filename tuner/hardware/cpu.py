"""The processors that this process may use, quotas and affinity included."""

import math
import platform
import sys
from pathlib import Path

import psutil

from tuner.hardware import cgroups
from tuner.system.processes import output_of

_WINDOWS_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"


def name() -> str:
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _WINDOWS_KEY) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    if sys.platform == "darwin":
        return output_of("sysctl", "-n", "machdep.cpu.brand_string").strip() or platform.machine()
    for line in cgroups.read(Path("/proc/cpuinfo")).splitlines():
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
    for group in cgroups.above(pid):
        share, _, period = cgroups.read(group / "cpu.max").partition(" ")
        if share.isdecimal():
            limits.append((int(share) / int(period), group))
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
        return cgroups.counters(limit[1] / "cpu.stat").get("usage_usec", 0) / 1e6, limit[0]
    times = psutil.cpu_times(percpu=True)
    ours = [times[index] for index in processors if index < len(times)] or times
    return sum(t.user + t.system + getattr(t, "nice", 0) for t in ours), len(ours)
