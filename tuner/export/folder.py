"""The folder that gets the winner. No file in it is replaced unless the tuner wrote it."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.export.env import env_file
from tuner.export.handover import Handover
from tuner.export.modelfile import modelfile
from tuner.system.files import require_writable, write_bytes

MODELFILE, VARIABLES = "Modelfile", "ollama.env"
_WRITTEN = ".tuner-written"


def require_ours(folder: Path) -> None:
    require_writable(folder, "--out")
    for name in (MODELFILE, VARIABLES):
        path = folder / name
        if path.exists() and (
            not path.is_file() or _hash(path.read_bytes()) not in _adapter(folder)
        ):
            raise BadInput(
                f"{path} wasn't written by the tuner, or has been edited since. "
                "Move it, or choose another folder with --out."
            )


def write_folder(handover: Handover, folder: Path, progress: Progress) -> None:
    require_ours(folder)
    files = {
        MODELFILE: modelfile(handover, folder, progress, relative=True).encode(),
        VARIABLES: env_file(handover, progress).encode(),
    }
    # First, so that a file is known as ours even if the tuner is killed right after writing it.
    hashes = sorted({*_adapter(folder), *map(_hash, files.values())})
    write_bytes(folder / _WRITTEN, json.dumps(hashes).encode())
    for name, data in files.items():
        write_bytes(folder / name, data)


def _adapter(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return list(map(str, json.loads((folder / _WRITTEN).read_bytes())))
    return []


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
