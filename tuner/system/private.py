"""Files and folders that only their owner can read, as all that may hold the user's text are."""

import os
import stat
import subprocess
import sys
from contextlib import suppress
from io import FileIO
from pathlib import Path

_WINDOWS_OWNER = "*S-1-3-4"  # names the owner in every language


def create(path: Path, mode: int = 0o600) -> FileIO:
    """A new, empty file. Nothing that exists is replaced, and no link is followed."""
    file = FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, mode & 0o600))
    restrict(path)
    return file


def restrict(path: Path, *, keep_writing_group: bool = False) -> bool:
    """False where the file system has no permissions, as on most USB drives, or for another's."""
    if sys.platform != "win32":
        mode = stat.S_IMODE(path.stat().st_mode)
        shut_out = 0o007 if keep_writing_group and mode & stat.S_IWGRP else 0o077
        if mode & shut_out:
            with suppress(OSError):
                path.chmod(mode & ~shut_out)
        return not path.stat().st_mode & shut_out
    # Windows ignores the mode, and lets a file inherit its folder's readers.
    icacls = Path(os.environ["SYSTEMROOT"], "System32", "icacls.exe")
    passed_on = "(OI)(CI)" if path.is_dir() else ""
    rights = "/inheritance:r", "/grant:r", f"{_WINDOWS_OWNER}:{passed_on}F"
    return subprocess.run([icacls, path.absolute(), *rights], capture_output=True).returncode == 0
