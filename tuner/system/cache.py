"""The folder where the tuner keeps what it downloads and builds.

TUNER_CACHE may name any folder of the user's. So the tuner makes a folder of its own in there,
marks it, and writes and deletes only inside a folder with that mark.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.system import private
from tuner.system.files import move, require_writable
from tuner.system.locks import holding

_NAME = "tuner-cache"
_MARKER = "made-by-ollama-tuner.txt"
_IN_USE = "in-use.lock"
_ANNEX = "annex"  # in a scratch folder, names its part on another drive


def cache_place() -> Path:
    """The folder that holds the cache. All else in it is the user's."""
    chosen = os.environ.get("TUNER_CACHE")
    folder = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("ollama-tuner")
    # The Microsoft Store's Python really writes elsewhere, and Ollama must be given that place.
    return folder.resolve() if os.name == "nt" else folder


def cache_dir() -> Path:
    """It may not exist yet. A name is passed over if the user, or another account, has taken it."""
    folder, number = cache_place() / _NAME, 1
    while os.path.lexists(folder) and not _is_ours(folder):
        number += 1
        folder = folder.with_name(f"{_NAME}-{number}")
    return folder


def made_cache() -> Path:
    """Call this before anything is written in the cache or removed from it."""
    folder = cache_dir()
    for store in (os.environ.get("OLLAMA_MODELS"), "~/.ollama/models"):
        require_outside_cache(store)
    if not _is_ours(folder):
        require_writable(folder.parent, "the variable TUNER_CACHE")
        folder.parent.mkdir(parents=True, exist_ok=True)
        _make_ours(folder)
    require_writable(folder, "the variable TUNER_CACHE")
    for path in (*folder.glob("*"), *folder.glob("models/*"), *folder.glob("scratch/*")):
        if os.path.realpath(path) != str(path.parent.resolve() / path.name):
            raise BadInput(
                f"{path} is a link, and the tuner would delete files behind it. Remove the link. "
                "To keep the cache elsewhere, set TUNER_CACHE."
            )
    return folder


def require_outside_cache(store: str | Path | None) -> None:
    """The user's models couldn't be told from the tuner's there."""
    path = store and os.path.expanduser(store)  # noqa: PTH111 - pathlib raises for ~nobody
    if path and Path(os.path.realpath(path)).is_relative_to(cache_dir().resolve()):
        raise BadInput(
            f"Ollama's store {store} is inside the tuner's cache {cache_dir()}, where the tuner "
            "deletes files. Move the store out of it, or set TUNER_CACHE to another folder."
        )


def _is_ours(folder: Path) -> bool:
    return os.path.isfile(folder / _MARKER)  # noqa: PTH113 - pathlib raises for another account's


def _make_ours(folder: Path) -> None:
    """It gets its name once it is marked, so no kill and no second tuner finds it unmarked."""
    new = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        private.restrict(new)
        (new / _MARKER).write_bytes(b"ollama-tuner deletes files here. Keep none of yours in it.\n")
        if os.path.lexists(folder):  # or an empty one would be replaced
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder))
        move(new, folder)
    except OSError:
        shutil.rmtree(new, ignore_errors=True)
        if not _is_ours(folder):
            raise


@contextmanager
def changing_cache(progress: Progress, deadline: Deadline) -> Iterator[None]:
    """One tuner at a time adds to the cache or frees it. The holder may ask again."""
    lock = filelock.FileLock(made_cache() / "tuner.lock", is_singleton=True)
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
            _make_ours(annex)
            return annex
    return scratch


def _annex_name(scratch: Path) -> str:
    return f"ollama-tuner-{scratch.name}"


def _remove_annex(scratch: Path) -> None:
    with suppress(OSError):
        annex = Path(os.fsdecode((scratch / _ANNEX).read_bytes()), _annex_name(scratch))
        if _is_ours(annex):
            shutil.rmtree(annex, ignore_errors=True)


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
