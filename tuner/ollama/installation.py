"""The user's Ollama: its program, its store, and the settings that its server runs with."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.ollama import conda

PRIVATE_MARK = "TUNER_PRIVATE_SERVER"
DEFAULT_PORT = 11434
DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "HSA_OVERRIDE_GFX_VERSION",
)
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
        "MULTIUSER_CACHE",
        "NEW_ENGINE",
        "NUM_PARALLEL",
        "SCHED_SPREAD",
        "VULKAN",
    )
)
SERVICE_HOME = Path("/usr/share/ollama")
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


@dataclass(frozen=True)
class _Service:
    what: str
    program: str
    variables: Mapping[str, str]
    home: Path


def find_installation(program: str | Path | None, progress: Progress) -> Installation:
    service = _running_server() or _systemd_unit()
    if service:
        variables = service.variables
        passed_on = [name for name in variables if name.startswith(("LLAMA_ARG_", "GGML_"))]
    else:
        variables, passed_on = os.environ, []
    settings = {
        name: variables[name]
        for name in sorted({*SPEED_VARIABLES, *DEVICE_VARIABLES, *passed_on})
        if name in variables
    }
    # A scheduler's allocation binds us whatever the service may use.
    settings |= {name: os.environ[name] for name in DEVICE_VARIABLES if name in os.environ}
    store = os.environ.get("OLLAMA_MODELS") or variables.get("OLLAMA_MODELS")
    home = service.home if service else Path.home()
    return Installation(
        program=_program(program, service, progress),
        store=Path(store).expanduser().absolute() if store else home / ".ollama" / "models",
        settings=settings,
        settings_from=service.what if service else "your shell",
    )


def server_url(setting: str | None = None) -> httpx.URL:
    """Where the user's server listens, from OLLAMA_HOST as Ollama reads it."""
    setting = (os.environ.get("OLLAMA_HOST", "") if setting is None else setting).strip("\"' ")
    if "://" not in setting:
        setting = f"127.0.0.1{setting}" if setting[:1] in ("", ":") else setting
        address, slash, path = setting.partition("/")
        port = "" if ":" in address.rpartition("]")[2] else f":{DEFAULT_PORT}"
        setting = f"http://{address}{port}{slash}{path}"
    try:
        url = httpx.URL(setting)
    except httpx.InvalidURL as error:
        raise BadInput(f"OLLAMA_HOST is no address ({error}). Write it as HOST:PORT.") from error
    return url.copy_with(host="127.0.0.1") if url.host in ("0.0.0.0", "::") else url


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def loaded_models() -> list[str]:
    """What the user's local server has in memory. Asking changes nothing there."""
    url = server_url()
    if is_loopback(url.host):
        with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
            answer = httpx.get(url.join("/api/ps"), timeout=2, trust_env=False).json()
            return [model["name"] for model in answer["models"]]
    return []


def _program(given: str | Path | None, service: _Service | None, progress: Progress) -> Path:
    if given:
        found = shutil.which(Path(given).expanduser().absolute()) or shutil.which(given)
        if not found:
            raise BadInput(f"{given} is not a program. Give --ollama the path of `ollama`.")
        return Path(found).absolute()
    for candidate in (service and service.program, "ollama", *APP_PROGRAMS):
        if candidate and (found := shutil.which(Path(candidate).expanduser())):
            return Path(found).absolute()
    return conda.own_ollama(progress)


def _running_server() -> _Service | None:
    """The readable `ollama serve` that OLLAMA_HOST points at."""
    for process in psutil.process_iter(["name"]):
        if not (process.info["name"] or "").lower().startswith("ollama"):
            continue
        with suppress(psutil.Error, BadInput, OSError):
            if process.cmdline()[1:2] not in (["serve"], ["start"]) or _in_container(process):
                continue
            variables = process.environ()
            port = server_url(variables.get("OLLAMA_HOST", "")).port
            if PRIVATE_MARK not in variables and port == server_url().port:
                home = Path(variables.get("HOME") or Path.home())
                return _Service("your running server", process.exe(), variables, home)
    return None


def _in_container(process: psutil.Process) -> bool:
    return sys.platform == "linux" and not Path(f"/proc/{process.pid}/root").samefile("/")


def _systemd_unit() -> _Service | None:
    command = ["systemctl", "show", "ollama", "-p", "Environment,EnvironmentFiles,ExecStart,User"]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    lines = [line.partition("=")[::2] for line in shown.splitlines()]
    unit = dict(lines)
    if "path=" not in unit.get("ExecStart", ""):
        return None
    assignments = shlex.split(unit.get("Environment", ""))
    for name, value in lines:
        if name == "EnvironmentFiles":
            with suppress(OSError, ValueError):
                text = Path(value.partition(" (ignore_errors")[0]).read_text()
                assignments += shlex.split(text, comments=True)
    variables = dict(assignment.partition("=")[::2] for assignment in assignments)
    home = SERVICE_HOME
    with suppress(RuntimeError):
        home = Path(variables.get("HOME") or f"~{unit.get('User') or 'root'}").expanduser()
    program = unit["ExecStart"].partition("path=")[2].partition(" ;")[0]
    return _Service("the systemd service", program, variables, home)
