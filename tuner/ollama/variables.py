"""The variables of a server: those that are its settings, and those that it merely inherits."""

import os
from collections.abc import Mapping
from pathlib import Path

from tuner.knobs.table import BY_VARIABLE
from tuner.ollama.devices import SELECTING
from tuner.ollama.kernel_cache import kernel_cache

PRIVATE_MARK = "TUNER_PRIVATE_SERVER"
SELECTING_VARIABLES = tuple(dict.fromkeys(name for names in SELECTING.values() for name in names))
# The order says which card a number means.
CHOOSING_DEVICES = (*SELECTING_VARIABLES, "CUDA_DEVICE_ORDER")
DEVICE_VARIABLES = (*CHOOSING_DEVICES, "HSA_OVERRIDE_GFX_VERSION", "JETSON_JETPACK")
# The `OLLAMA_` variables that are known to bear on speed.
SPEED_VARIABLES = tuple(name for name in BY_VARIABLE if name.startswith("OLLAMA_")) + tuple(
    f"OLLAMA_{name}"
    for name in (
        "CONTEXT_LENGTH",
        "GO_TEMPLATE",
        "GPU_OVERHEAD",
        "IGPU_ENABLE",
        "INTEL_GPU",
        "LLM_LIBRARY",
        "LOAD_TIMEOUT",
        "MAX_QUEUE",
        "MULTIUSER_CACHE",
        "NEW_ENGINE",
        "VULKAN",
    )
)
_FOR_THE_RUNNER = ("LLAMA_ARG_", "GGML_", "HSA_OVERRIDE_GFX_VERSION_")
_WITHHELD = (
    *("OLLAMA_DEBUG", "OLLAMA_DEBUG_LOG_REQUESTS"),  # these would write prompts to disk
    *("OLLAMA_AUTH", "OLLAMA_API_KEY", "TUNER_HEADERS"),  # these are credentials or ask for them
    "CUDA_CACHE_DISABLE",  # every trial would compile its kernels again
)
# What any program needs to run and to reach a registry. A systemd unit doesn't list these.
_BASICS = {
    *("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "USER", "SSL_CERT_FILE"),
    *("SSL_CERT_DIR", "HTTPS_PROXY", "NO_PROXY", "SYSTEMROOT", "SYSTEMDRIVE", "WINDIR"),
    *("PATHEXT", "APPDATA", "LOCALAPPDATA", "PROGRAMFILES", "CUDA_PATH", "HIP_PATH", "ROCM_PATH"),
}


def speed_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that a study stores and exports."""
    return {name: variables[name] for name in sorted(variables) if _is_setting(name)}


def inherited(variables: Mapping[str, str]) -> dict[str, str]:
    """What a private server takes from the user's environment, beside each trial's settings."""
    basics = {name: text for name, text in os.environ.items() if name.upper() in _BASICS}
    theirs = {n: text for n, text in variables.items() if not _is_setting(n) and n not in _WITHHELD}
    # Drivers keep compiled kernels and shaders in these. A service's own aren't ours to write in.
    caches = {
        "CUDA_CACHE_PATH": str(kernel_cache()),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }
    return basics | theirs | caches


def _is_setting(name: str) -> bool:
    known = (*BY_VARIABLE, *SPEED_VARIABLES, *DEVICE_VARIABLES)
    return name in known or name.startswith(_FOR_THE_RUNNER)
