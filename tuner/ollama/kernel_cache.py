"""Where CUDA keeps the kernels that it compiles on first use, which takes seconds for each."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tuner.system.cache import cache_dir


def kernel_cache() -> Path:
    """This account's own, which outlasts a private server's home folder."""
    usual = _place(os.environ, Path.home())
    nearest = next(filter(os.path.exists, (usual, *usual.parents)))
    return usual if os.access(nearest, os.W_OK) else cache_dir() / "kernels"


def start_from_services(variables: Mapping[str, str], home: Path) -> None:
    """Copy the service's kernels if this account has none. Two caches can't be merged."""
    ours, theirs = kernel_cache(), _place(variables, home)
    with suppress(OSError):  # what can't be read is compiled once instead
        if not ours.exists() and any(theirs.iterdir()):
            ours.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=ours.parent) as draft:
                Path(shutil.copytree(theirs, Path(draft, "copy"))).rename(ours)


def _place(variables: Mapping[str, str], home: Path) -> Path:
    if chosen := variables.get("CUDA_CACHE_PATH"):
        return Path(chosen).absolute()
    if os.name == "nt":
        return Path(variables.get("APPDATA") or home / "AppData/Roaming", "NVIDIA/ComputeCache")
    return home / ".nv/ComputeCache"
