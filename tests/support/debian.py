"""Debian's packages, unpacked into a folder. That needs no root, and changes nothing else.

As a script it gives pip to its Python, which Debian ships without. So it imports no package.
"""

import subprocess
import sys
import tempfile
from pathlib import Path


def unpack(package, root):
    """With those of its dependencies that the system lacks."""
    with tempfile.TemporaryDirectory() as folder:
        for part in ("lists", "archives"):
            Path(folder, part, "partial").mkdir(parents=True)
        private = f"Dir::State::Lists={folder}/lists", f"Dir::Cache={folder}", "Debug::NoLocking=1"
        apt = ["apt-get", "-qq", *(f"-o{setting}" for setting in private)]
        subprocess.run([*apt, "update"], check=True)
        only_fetch = "--download-only", "--reinstall", "--no-install-recommends"
        subprocess.run([*apt, "install", *only_fetch, package], check=True)
        for archive in Path(folder, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        unpack("python3-pip-whl", root)
        (wheel,) = Path(root).rglob("pip-*.whl")
        subprocess.run([sys.executable, wheel / "pip", "install", "--quiet", wheel], check=True)
