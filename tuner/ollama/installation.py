"""The user's Ollama: its program, its store, and the settings that its server runs with."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.ollama import conda, launcher
from tuner.ollama.address import is_loopback, server_url
from tuner.ollama.service import Service, running_service, systemd_unit

PRIVATE_MARK = "TUNER_PRIVATE_SERVER"
CHOOSING_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
DEVICE_VARIABLES = (*CHOOSING_DEVICES, "HSA_OVERRIDE_GFX_VERSION")
# The only `OLLAMA_` variables that bear on speed. The rest are addresses, keys and logging.
SPEED_VARIABLES = tuple(
    f"OLLAMA_{name}"
    for name in (
        "CONTEXT_LENGTH",
        "FLASH_ATTENTION",
        "GO_TEMPLATE",
        "GPU_OVERHEAD",
        "IGPU_ENABLE",
        "INTEL_GPU",
        "KV_CACHE_TYPE",
        "LLM_LIBRARY",
        "LOAD_TIMEOUT",
        "MAX_QUEUE",
        "MULTIUSER_CACHE",
        "NEW_ENGINE",
        "NUM_PARALLEL",
        "SCHED_SPREAD",
        "VULKAN",
    )
)
APP_PROGRAMS = (
    "/usr/local/bin/ollama",
    "/Applications/Ollama.app/Contents/Resources/ollama",
    "~/AppData/Local/Programs/Ollama/ollama.exe",
)


@dataclass(frozen=True)
class Installation:
    program: Path
    store: Path
    settings: dict[str, str]
    settings_from: str
    service: Service | None = None


def find_installation(program: str | Path | None, progress: Progress) -> Installation:
    # A container's program and store are out of our reach.
    service = running_service(server_url().port, containers=False)
    if not service or PRIVATE_MARK in service.variables:
        service = systemd_unit()
    variables = service.variables if service else os.environ
    settings = speed_settings(variables, inherited=service is not None)
    # A scheduler's allocation binds us whatever the service may use.
    settings |= {name: os.environ[name] for name in DEVICE_VARIABLES if name in os.environ}
    store = os.environ.get("OLLAMA_MODELS") or variables.get("OLLAMA_MODELS")
    home = service.home if service else Path.home()
    return Installation(
        program=_program(program, service, progress),
        store=Path(store).expanduser().absolute() if store else home / ".ollama" / "models",
        settings=settings,
        settings_from=service.what if service else "your shell",
        service=service,
    )


def speed_settings(variables: Mapping[str, str], *, inherited: bool = True) -> dict[str, str]:
    """`inherited` adds what the server passes on to llama.cpp."""
    passed_on = [
        name for name in variables if inherited and name.startswith(("LLAMA_ARG_", "GGML_"))
    ]
    names = sorted({*SPEED_VARIABLES, *DEVICE_VARIABLES, *passed_on})
    return {name: variables[name] for name in names if name in variables}


def loaded_models() -> list[str]:
    """What the user's local server has in memory. Asking changes nothing there."""
    url = server_url()
    if is_loopback(url.host):
        with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
            answer = httpx.get(url.join("/api/ps"), timeout=2, trust_env=False).json()
            return [model["name"] for model in answer["models"]]
    return []


def _program(given: str | Path | None, service: Service | None, progress: Progress) -> Path:
    if given and launcher.is_launcher(given):
        return Path(given)
    if given:
        found = shutil.which(str(Path(given).expanduser().absolute())) or shutil.which(str(given))
        if not found:
            raise BadInput(f"{given} is not a program. Give --ollama the path of `ollama`.")
        return Path(found).absolute()
    for candidate in (service and service.program, "ollama", *APP_PROGRAMS):
        if candidate and (found := shutil.which(str(Path(candidate).expanduser()))):
            return Path(found).absolute()
    return conda.own_ollama(progress)
