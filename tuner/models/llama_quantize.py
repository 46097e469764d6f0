"""The `llama-quantize` that comes with Ollama from 0.30.

Later releases no longer quantize a GGUF model themselves. The program also needs no copy of it.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from tuner.core.deadline import Deadline
from tuner.core.errors import TunerError
from tuner.ollama import gguf
from tuner.ollama.installation import library_folders
from tuner.system.processes import run_guarded

# Or Ollama's build would hide a vision tower from itself, and leave it out of the result.
_KEEP_ALL_TENSORS = {"OLLAMA_LLAMA_CPP_COMPAT": "0"}


def find_quantizer(ollama: Path) -> Path | None:
    found = (shutil.which("llama-quantize", path=folder) for folder in library_folders(ollama))
    return next(map(Path, filter(None, found)), None)


def quantize(
    program: Path,
    source: Path,
    target: Path,
    kind: str,
    environment: Mapping[str, str],
    deadline: Deadline,
) -> None:
    command = [str(program), str(source), str(target), kind.upper()]
    variables = {**environment, **_KEEP_ALL_TENSORS}
    status, said = run_guarded(command, b"", deadline.cap(), env=variables)
    deadline.cap()
    if status != 0:
        raise TunerError(f"{program} couldn't build {kind}: {said.strip()[-200:]}")
    if gguf.read_header(target).shapes.keys() != gguf.read_header(source).shapes.keys():
        raise TunerError(f"{program} left tensors out of {kind}, so it isn't the same model.")
