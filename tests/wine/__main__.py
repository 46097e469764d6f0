"""Runs tests/systems on the installed wheel, with Windows' Python under Wine.

Arguments go to pytest. The Windows tuner's `--host` is a real Ollama on this Linux.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import rattler
from uv import find_uv_bin

from tests.support import real

ROOT, HERE = Path(__file__).parents[2], Path(__file__).parent
PYTHON = "3.11"  # from 3.12, `platform` makes a WMI call that crashes Wine 8
COMPILER = "x86_64-w64-mingw32-gcc"
_NEEDED = "apt-get install --no-install-recommends wine wine64 gcc-mingw-w64-x86-64-win32"


class Wine:
    def __init__(self, folder):
        self.prefix = folder / "prefix"
        self.c = self.prefix / "drive_c"
        self.variables = os.environ | {
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            # Python brings Microsoft's C library, which has the `crealf` that numpy needs.
            "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe,mscoree,mshtml=d",
        }
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)

    def run(self, *command):
        """Through pipes, as Windows' Python can't use a file that Linux opened."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(["wine", *command], env=self.variables, **pipes) as process:
            while block := process.stdout.read1():
                sys.stdout.buffer.write(block)
                sys.stdout.flush()
        if process.returncode:
            sys.exit(process.returncode)

    def set_up(self):
        self.run("winecfg", "-v", "win10")
        library = self.c / "windows" / "system32" / "bcryptprimitives.dll"
        run(COMPILER, "-shared", "-o", library, HERE / "bcryptprimitives.c", "-ladvapi32")
        (second := self.prefix / "drive_d").mkdir()
        (second / ".windows-serial").write_text("44444444\n")
        (self.prefix / "dosdevices" / "d:").symlink_to(second)
        asyncio.run(install_python(self.c / "Python"))

    def install_tuner(self):
        """Gives the environment's Python. Windows' own pip makes `tune.exe`."""
        uv, venv = find_uv_bin(), self.c / "Zoë's tools"
        self.run(self.c / "Python" / "python.exe", "-m", "venv", r"C:\Zoë's tools")
        packages = venv / "Lib" / "site-packages"
        run(uv, "build", "--quiet", "--wheel", "--out-dir", self.c, ROOT)
        target = "--python-platform", "windows", "--python-version", PYTHON, "--target", packages
        wanted = "-r", ROOT / "pyproject.toml", "pytest", "distlib"
        run(uv, "pip", "install", "--quiet", "--python", sys.executable, *target, *wanted)
        python, (wheel,) = venv / "Scripts" / "python.exe", self.c.glob("*.whl")
        self.run(python, "-m", "pip", "install", "--quiet", "--no-index", rf"C:\{wheel.name}")
        shutil.copy(HERE / "sitecustomize.py", packages)
        return python

    def end(self):
        """All processes of this prefix, and no others."""
        subprocess.run(["wineserver", "--kill"], env=self.variables)
        subprocess.run(["wineserver", "--wait"], env=self.variables)


async def install_python(prefix):
    records = await rattler.solve(
        ["conda-forge"], [f"python {PYTHON}.*"], platforms=["win-64", "noarch"]
    )
    await rattler.install(records, prefix, platform=rattler.Subdir("win-64"), show_progress=False)


def run(*command):
    subprocess.run(command, check=True)


def main():
    if not (shutil.which("wine") and shutil.which(COMPILER)):
        sys.exit(f"These tests need Wine and MinGW. On Debian: {_NEEDED}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wine = Wine(folder)
        try:
            wine.set_up()
            python = wine.install_tuner()
            with real.users_server(folder / "store", folder / "home") as server:
                server.create("smol:f16", f'FROM "{real.whole_gguf()}"')
                wine.variables["TUNER_TEST_HOST"] = server.host
                wine.run(python, "-m", "pytest", "tests/systems", *sys.argv[1:])
        finally:
            wine.end()


if __name__ == "__main__":
    main()
