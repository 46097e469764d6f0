"""What the kernel does when main memory runs out."""

import re
from pathlib import Path


def oom_kills() -> int:
    """The processes that it has ended for that since it started. Only Linux tells."""
    try:
        counters = Path("/proc/vmstat").read_text()
    except OSError:
        return 0
    count = re.search(r"^oom_kill (\d+)$", counters, re.MULTILINE)
    return int(count[1]) if count else 0
