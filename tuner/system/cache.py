"""The folder where the tuner keeps what it downloads and builds."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.system.files import require_writable
from tuner.system.locks import holding

_IN_USE = "in-use.lock"
_ANNEX = "annex"  # in a scratch folder, names its part on another drive


def cache_dir() -> Path:
    chosen = os.environ.get("TUNER_CACHE")
    folder = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("ollama-tuner")
    # The Microsoft Store's Python really writes elsewhere, and Ollama must be given that place.
    return folder.resolve() if os.name == "nt" else folder


@contextmanager
def changing_cache(progress: Progress, deadline: Deadline) -> Iterator[None]:
    """One tuner at a time adds to the cache or frees it. The holder may ask again."""
    require_writable(cache_dir(), "the variable TUNER_CACHE")
    cache_dir().mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(cache_dir() / "tuner.lock", is_singleton=True)
    with holding(lock, deadline, lambda: progress.stage("Waiting for another tuner's build")):
        yield


@contextmanager
def scratch_folder(progress: Progress, deadline: Deadline) -> Iterator[Path]:
    """A folder for this run alone. Those that killed tuners have left are removed."""
    with ExitStack() as stack:
        with changing_cache(progress, deadline):
            scratch_in_use()
            (parent := cache_dir() / "scratch").mkdir(exist_ok=True)
            made = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(made))
            stack.enter_context(filelock.FileLock(folder / _IN_USE))
            stack.callback(_remove_annex, folder)
        yield folder


def folder_for_links(scratch: Path, targets: Path) -> Path:
    """Windows denies most accounts symbolic links, and a hard one can't leave its drive."""
    with suppress(OSError):
        (scratch / "link").symlink_to(_IN_USE)
        return scratch
    with suppress(OSError):
        if scratch.stat().st_dev != targets.stat().st_dev:
            annex = targets.resolve().parent / _annex_name(scratch)
            (scratch / _ANNEX).write_bytes(os.fsencode(annex.parent))
            annex.mkdir()
            return annex
    return scratch


def _annex_name(scratch: Path) -> str:
    return f"ollama-tuner-{scratch.name}"


def _remove_annex(scratch: Path) -> None:
    with suppress(OSError):
        parent = os.fsdecode((scratch / _ANNEX).read_bytes())
        shutil.rmtree(Path(parent, _annex_name(scratch)), ignore_errors=True)


def scratch_in_use() -> bool:
    """Whether any tuner runs on this cache. Call it while changing the cache."""
    in_use = False
    for folder in filter(Path.is_dir, (cache_dir() / "scratch").glob("*")):
        try:
            with filelock.FileLock(folder / _IN_USE, timeout=0):
                pass
        except filelock.Timeout:
            in_use = True
        except FileNotFoundError:
            pass  # its owner is removing it
        else:
            _remove_annex(folder)
            shutil.rmtree(folder, ignore_errors=True)
    return in_use
