"""Reading files as people save them, and writing so that none is ever half there."""

import codecs
import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tuner.core.errors import BadInput, TunerError
from tuner.core.units import show_bytes

DEFAULT_STORAGE = "studies.db"
MAX_TEXT_BYTES = 32_000_000  # about eight million tokens
# An accented letter in UTF-8, or more letters beyond ASCII in a row than a Western word has.
_UNLIKE_WESTERN = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80|\xef\xbb\xbf|[\x80-\xff]{5}")


class NotText(BadInput):
    pass


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise BadInput(
            f"Can't read the {what} {path}: {error.strerror}. Check the path."
        ) from error
    return decode(data, f"The {what} {path}")


def decode(data: bytes, subject: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise BadInput(f"{subject} is over {show_bytes(MAX_TEXT_BYTES)}. Give a smaller one.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif unmarked := re.match(rb"([\t-~]\0){4}|(\0[\t-~]){4}", data):
        encodings = ["utf-16-le" if unmarked[1] else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            if encoding == "utf-8-sig" and b"\0" not in data:
                _require_western(data, error.start, subject)
            continue
        if "\0" not in text:
            return text
    raise NotText(f"{subject} is not text. Save it as UTF-8.")


def _require_western(data: bytes, fault: int, subject: str) -> None:
    """Windows-1252 reads nearly any bytes, and would turn other encodings into nonsense."""
    if _UNLIKE_WESTERN.search(data):
        line = data.count(b"\n", 0, fault) + 1
        raise NotText(f"{subject}, line {line}: neither UTF-8 nor Windows-1252. Save it as UTF-8.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is whole."""
    from tuner.core.processes import is_running  # psutil is too slow a load for `tune --help`

    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial*"):
        writer = left.name.removeprefix(f".{path.name}.").partition(".")[0]
        if writer.isdecimal() and (int(writer) == os.getpid() or not is_running(int(writer))):
            left.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # or a full disk, or a power cut, shows only afterwards


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no space, and outlives the removal of its source just as a copy does."""
    with replacing(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            require_disk(target.parent, source.stat().st_size, f"Copying {source.name}")
            shutil.copyfile(source, partial)


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(candidate for candidate in (path, *path.parents) if os.path.lexists(candidate))


def require_writable(folder: Path, option: str) -> None:
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"Can't write in {folder}. Choose another place with {option}.")


def require_disk(folder: Path, size: float, purpose: str) -> None:
    free = shutil.disk_usage(nearest_existing(folder)).free
    if free < size * 1.05:
        raise TunerError(
            f"{purpose} needs {show_bytes(size)} in {folder}, and {show_bytes(free)} is free. "
            "Make room there; `tune clean` frees what the tuner holds."
        )
