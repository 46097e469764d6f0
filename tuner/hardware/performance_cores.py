"""The fast cores of a processor that also has slow ones. Threads wait for the slowest."""

import ctypes
import struct
import sys
from pathlib import Path

from tuner.hardware import cgroups
from tuner.system.processes import output_of

DEVICES = Path("/sys/devices")
_NEARLY_AS_FAST = 0.8  # ARM's largest cores often come in two sizes


def count() -> int:
    """0 where the system doesn't tell."""
    if sys.platform == "win32":
        query, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_ulong()
        query(0, None, ctypes.byref(size))  # RelationProcessorCore
        records = ctypes.create_string_buffer(size.value)
        return in_windows_records(records.raw) if query(0, records, ctypes.byref(size)) else 0
    if sys.platform == "darwin":
        return int(output_of("sysctl", "-n", "hw.perflevel0.physicalcpu") or 0)
    return _on_linux()


def in_windows_records(records: bytes) -> int:
    """Each has its size and its core's EfficiencyClass, in which higher is faster."""
    classes = []
    while records:
        size, efficiency = struct.unpack_from("<4xIxB", records)
        classes.append(efficiency)
        records = records[size:]
    return classes.count(max(classes, default=0))


def _on_linux() -> int:
    processors = DEVICES / "system" / "cpu"
    if listed := cgroups.read(DEVICES / "cpu_core" / "cpus"):  # Intel's, as in 0-11,20
        spans = [[int(end) for end in span.split("-")] for span in listed.split(",")]
        fast = [processors / f"cpu{n}" for span in spans for n in range(span[0], span[-1] + 1)]
    else:
        files = processors.glob("cpu*/cpu_capacity")
        capacities = {file.parent: int(cgroups.read(file) or 0) for file in files}
        least = _NEARLY_AS_FAST * max(capacities.values(), default=0)
        fast = [processor for processor, capacity in capacities.items() if capacity >= least]
    return len({cgroups.read(one / "topology" / "thread_siblings_list") for one in fast})
