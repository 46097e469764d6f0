"""Starting the private server on the user's own GPUs, and on no others."""

import os
from collections.abc import Mapping
from dataclasses import replace

from tuner.core.errors import BadInput, WontStart
from tuner.core.progress import Progress
from tuner.hardware import gpu
from tuner.ollama.capabilities import require_supported
from tuner.ollama.devices import SELECTING, Device, selecting_variable, working_together
from tuner.ollama.errors import OllamaError
from tuner.ollama.installation import Installation
from tuner.ollama.process import ServerProcess
from tuner.servers.read_back_gpus import identified

_MAKERS = {"cuda": ("nvidia",), "rocm": ("amd", "radeon")}


def start_on_allocation(
    process: ServerProcess, installation: Installation, share: tuple[int, int], progress: Progress
) -> tuple[Installation, list[Device]]:
    """`share` is this worker's place among those that divide the GPUs, and their number."""
    if (allocated := gpu.allocation(os.environ)) is not None:
        installation = _with(installation, {"CUDA_VISIBLE_DEVICES": allocated})
    devices = _start(process, installation)
    if share[1] > 1:
        installation = _with(installation, _share_of(devices, installation.settings, *share))
        source = f"{installation.settings_from} and --workers"
        installation = replace(installation, settings_from=source)
        devices = _start(process, installation)
    if strays := _rediscovered(devices, installation):
        progress.note(
            f"Through Vulkan, Ollama reaches a {strays[0].name} that isn't among your GPUs, so "
            "this runs with OLLAMA_VULKAN=0."
        )
        installation = _with(installation, {"OLLAMA_VULKAN": "0"})
        devices = _start(process, installation)
    return installation, devices


def _with(installation: Installation, variables: Mapping[str, str]) -> Installation:
    settings, imposed = (
        {**installation.settings, **variables},
        {**installation.imposed, **variables},
    )
    return replace(installation, settings=settings, imposed=imposed)


def _start(process: ServerProcess, installation: Installation) -> list[Device]:
    try:
        process.start(installation.settings)
    except OllamaError as failure:
        raise WontStart(f"{failure}.", "Name a working Ollama with --ollama.") from failure
    require_supported(process.version)
    return identified(process.devices())


def _rediscovered(devices: list[Device], installation: Installation) -> list[Device]:
    """The cards that are hidden from their maker's library, and that Vulkan lists all the same."""
    settings, libraries = installation.settings, {device.library for device in devices}
    # With no card left to it, a user may have hidden them all in order to get Vulkan.
    hiding_all = {} if "OLLAMA_VULKAN" in settings else installation.imposed
    words = [
        word
        for library, makers in _MAKERS.items()
        if (library in libraries and selecting_variable(library, settings) in settings)
        or selecting_variable(library, {}) in hiding_all
        for word in makers
    ]
    if SELECTING["vulkan"][0] in settings:
        return []  # the user has chosen among those too
    return [d for d in devices if d.library == "vulkan" and any(w in d.name.lower() for w in words)]


def _share_of(
    devices: list[Device], settings: Mapping[str, str], place: int, workers: int
) -> dict[str, str]:
    """The variable that gives a worker its part of the GPUs."""
    devices = [device for device in working_together(devices) if device.library in SELECTING]
    if not (each := len(devices) // workers):
        raise BadInput(
            f"--workers {workers} needs a CUDA, ROCm or Vulkan GPU for each, and Ollama may use "
            f"{len(devices)}. Lower it; on other machines, run the same command with one --storage."
        )
    variable = selecting_variable(devices[0].library, settings)
    parts = [devices[start : start + each] for start in range(0, each * workers, each)]
    if len(kinds := {" + ".join(device.name for device in part) for part in parts}) > 1:
        raise BadInput(
            f"Workers must have like GPUs, and these would get {' and '.join(sorted(kinds))}. "
            f"Name like ones in {variable}, or drop --workers."
        )
    return {variable: ",".join(device.id for device in parts[place])}
