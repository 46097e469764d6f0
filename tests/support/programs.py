"""Programs that conda-forge lacks: the system's own, or else fetched into the tests' cache."""

import ctypes.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import playwright

from tests.support import debian
from tests.support.real import DOWNLOADS
from tuner.system.files import replacing

_BROWSERS = "chromium", "chromium-browser", "google-chrome"
_LIBRARIES = "lib/*-gnu", "usr/lib/*-gnu", "usr/lib/*-gnu/systemd", "usr/lib/*-gnu/pulseaudio"


def chromium():
    """None for Playwright's own."""
    if _is_debian() and not ctypes.util.find_library("atomic"):  # which Playwright's Node needs
        node = Path(playwright.__file__).with_name("driver") / "node"
        os.environ["PLAYWRIGHT_NODEJS_PATH"] = _unpacked("libatomic1", node)
    if found := next(filter(None, map(shutil.which, _BROWSERS)), None):
        return found
    if _is_debian():
        return _unpacked("chromium", "usr/lib/chromium/chromium")
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return None


def systemd_analyze():
    """The words that start it. An ordinary account can't make the /run/systemd that it wants."""
    if found := shutil.which("systemd-analyze"):
        return [found]
    assert shutil.which("apt-get"), "these tests need systemd-analyze on PATH"
    return [_unpacked("systemd", "usr/bin/systemd-analyze"), "--user"]


def _is_debian():
    """Ubuntu's Chromium is only a snap."""
    return platform.freedesktop_os_release()["ID"] == "debian"


def _unpacked(package, program):
    """A script that runs the program with the files that came with the package."""
    root = DOWNLOADS / f"debian-{package}"
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / "lock"):
        if not (finished := root / "fonts.conf").exists():
            debian.unpack(package, root)
            folders = (f"<dir>{top}/usr/share/fonts</dir>" for top in ("", root))
            finished.write_text(f"<fontconfig>{''.join(folders)}</fontconfig>")
    libraries = [folder for pattern in _LIBRARIES for folder in root.glob(pattern)]
    words = [
        f"LD_LIBRARY_PATH={':'.join(map(str, libraries))}",
        f"FONTCONFIG_FILE={finished}",
        f"SYSTEMD_UNIT_PATH={root}/usr/lib/systemd/user",
        f"XDG_RUNTIME_DIR={root}",
        str(root / program),
    ]
    with replacing(root / "run") as script:
        script.write_text(f'#!/bin/sh\nexec env {shlex.join(words)} "$@"\n')
        script.chmod(0o755)
    return str(root / "run")


if __name__ == "__main__":
    print(chromium(), systemd_analyze())
