"""What the tuner holds in its cache, and freeing it. No export points into the cache."""

import shutil
from dataclasses import dataclass

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.models.builder import cache_store
from tuner.ollama.address import server_url
from tuner.ollama.service import running_service, systemd_unit
from tuner.ollama.variables import PRIVATE_MARK
from tuner.system.cache import cache_dir, changing_cache, require_outside_cache, scratch_in_use

# The saved --serve-commands stay, as studies name them.
_FOLDERS = {
    "ollama": "conda-forge's Ollama",
    "ollama-packages": "an unfinished download of Ollama",
    "converter": "the Ollama that converted the demo's model",
    "converter-packages": "an unfinished download of Ollama",
    "kernels": "compiled GPU kernels",
    "scratch": "files of a run that was killed",
    "models": "unfinished builds and downloads",
}


@dataclass(frozen=True)
class Held:
    what: str
    bytes: int


def held() -> list[Held]:
    store, found, seen = cache_store(), [], set()
    for name in store.names():
        try:
            layers = [layer for layer in store.read(name).layers if layer.path not in seen]
        except BadInput:
            continue
        seen |= {layer.path for layer in layers}
        found.append(Held(str(name), sum(layer.size for layer in layers)))
    for folder, what in _FOLDERS.items():
        files = (cache_dir() / folder).rglob("*")
        size = sum(p.lstat().st_size for p in files if not p.is_dir() and p not in seen)
        if size > (1e6 if folder == "models" else 0):  # below that, the manifests
            found.append(Held(what, size))
    return found


def clean(progress: Progress) -> None:
    for service in (running_service(server_url().port, containers=False), systemd_unit()):
        if service and PRIVATE_MARK not in service.variables:
            require_outside_cache(service.variables.get("OLLAMA_MODELS"))
    with changing_cache(progress, Deadline()):
        if scratch_in_use():
            raise TunerError(
                "A `tune` is running, and may need all of it. Clean when it has ended."
            )
        for folder in _FOLDERS:
            if (cache_dir() / folder).exists():
                shutil.rmtree(cache_dir() / folder)
