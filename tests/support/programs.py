"""Programs that conda-forge lacks: the system's own, or else fetched into the tests' cache."""

import platform
import shlex
import shutil
import subprocess
import sys

import filelock

from tests.support import debian
from tests.support.real import DOWNLOADS

_BROWSERS = "chromium", "chromium-browser", "google-chrome"
_LIBRARIES = "lib/*-gnu", "usr/lib/*-gnu", "usr/lib/*-gnu/systemd", "usr/lib/*-gnu/pulseaudio"


def chromium():
    """None for Playwright's own."""
    if found := next(filter(None, map(shutil.which, _BROWSERS)), None):
        return found
    if _is_debian():
        return _unpacked("chromium", "usr/lib/chromium/chromium")
    subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    return None


def systemd_analyze():
    if found := shutil.which("systemd-analyze"):
        return found
    assert shutil.which("apt-get"), "these tests need systemd-analyze on PATH"
    return _unpacked("systemd", "usr/bin/systemd-analyze")


def _is_debian():
    """Ubuntu's Chromium is only a snap."""
    return platform.freedesktop_os_release()["ID"] == "debian"


def _unpacked(package, program):
    """A script that runs the program with the files that came with it."""
    root = DOWNLOADS / f"debian-{package}"
    root.mkdir(parents=True, exist_ok=True)
    script = root / "run"
    with filelock.FileLock(root / "lock"):
        if not script.exists():
            debian.unpack(package, root)
            fonts = "/usr/share/fonts", root / "usr/share/fonts"
            folders = "".join(f"<dir>{folder}</dir>" for folder in fonts)
            (root / "fonts.conf").write_text(f"<fontconfig>{folders}</fontconfig>")
            libraries = [folder for pattern in _LIBRARIES for folder in root.glob(pattern)]
            words = [
                f"LD_LIBRARY_PATH={':'.join(map(str, libraries))}",
                f"FONTCONFIG_FILE={root}/fonts.conf",
                f"SYSTEMD_UNIT_PATH={root}/lib/systemd/system:{root}/usr/lib/systemd/system",
                str(root / program),
            ]
            script.touch(0o755)
            script.write_text(f'#!/bin/sh\nexec env {shlex.join(words)} "$@"\n')
    return str(script)


if __name__ == "__main__":
    print(chromium(), systemd_analyze())
