"""A new file that only its owner can read."""

import os
import subprocess
import sys
from io import FileIO
from pathlib import Path

from tuner.core.errors import BadInput

_WINDOWS_OWNER = "*S-1-3-4"  # names the owner in every language


def create(path: Path) -> FileIO:
    """Nothing that exists is replaced, and no link is followed."""
    try:
        return FileIO(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600))
    except FileExistsError:
        raise BadInput(f"{path} exists already. Move it, or choose another name with -o.") from None
    except OSError as error:
        raise BadInput(
            f"Can't create {path}: {error.strerror}. Choose another place with -o."
        ) from error


def restrict(path: Path) -> bool:
    """False where the file system has no permissions, as on most USB drives."""
    if sys.platform != "win32":
        return not path.stat().st_mode & 0o077
    # Windows ignores the mode, and lets a file inherit its folder's readers.
    icacls = Path(os.environ["SYSTEMROOT"], "System32", "icacls.exe")
    rights = "/inheritance:r", "/grant:r", f"{_WINDOWS_OWNER}:F"
    return subprocess.run([icacls, path.absolute(), *rights], capture_output=True).returncode == 0
