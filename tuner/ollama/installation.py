"""The user's Ollama: its program, its store, and the settings that its server runs with."""

import os
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import httpx

from tuner.core.errors import BadInput, NoPrivateServer, TunerError
from tuner.core.progress import Progress
from tuner.core.units import parse_switch
from tuner.ollama import conda
from tuner.ollama.address import is_loopback, server_url
from tuner.ollama.command_launcher import CommandLauncher
from tuner.ollama.desktop_app import desktop_app
from tuner.ollama.launcher import Launcher
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.runner_config import config_home
from tuner.ollama.service import Service, has_snap, running_service, systemd_unit
from tuner.ollama.service_kind import Kind
from tuner.ollama.variables import (
    DEVICE_VARIABLES,
    PRIVATE_MARK,
    SELECTING_VARIABLES,
    inherited,
    speed_settings,
)

APP_PROGRAMS = (
    "/usr/local/bin/ollama",
    "/Applications/Ollama.app/Contents/Resources/ollama",
    "~/AppData/Local/Programs/Ollama/ollama.exe",
)


@dataclass(frozen=True)
class Installation:
    launcher: Launcher
    store: Path
    settings: dict[str, str]
    settings_from: str
    service: Service | None = None
    environment: dict[str, str] = field(default_factory=dict, repr=False)  # bar the settings
    imposed: dict[str, str] = field(default_factory=dict)  # the settings that keep an allocation

    @property
    def program(self) -> Path:
        return self.launcher.path

    @property
    def may_use_vulkan(self) -> bool:
        """It ignores the variables that keep CUDA or ROCm to some of the cards."""
        settings = self.settings
        is_off = parse_switch(settings.get("OLLAMA_VULKAN", "1")) is False
        if is_off or settings.keys() & SELECTING_VARIABLES:
            return False
        return any((folder / "vulkan").is_dir() for folder in library_folders(self.program))

    @property
    def is_snap(self) -> bool:
        """Its wrapper overwrites OLLAMA_HOST and OLLAMA_MODELS with the user's own."""
        program = self.program.resolve()
        return program.name == "snap" or program.parts[1:2] == ("snap",)


def find_installation(
    program: str | Path | None, progress: Progress, serve_command: str | None = None
) -> Installation:
    """With a `serve_command`, no program is looked for."""
    # A container's program and store are out of our reach.
    service = running_service(server_url().port, containers=False)
    if not service or PRIVATE_MARK in service.variables:
        service = _installed_service()
    variables = service.variables if service else os.environ
    # A scheduler's allocation binds us whatever the service may use.
    imposed = {name: os.environ[name] for name in DEVICE_VARIABLES if name in os.environ}
    stores = [os.environ.get("OLLAMA_MODELS"), variables.get("OLLAMA_MODELS")]
    if service and service.kind is Kind.WINDOWS:
        stores.reverse()  # the shell's is the account's, which the app's own setting outranks
    store = stores[0] or stores[1]
    home = service.home if service else Path.home()
    launcher: Launcher
    if serve_command:
        launcher = CommandLauncher.saved(serve_command)
    else:
        launcher = LocalLauncher(_program(program, service, progress))
    return Installation(
        launcher=launcher,
        store=Path(store).expanduser().absolute() if store else home / ".ollama" / "models",
        settings=speed_settings(variables) | imposed,
        settings_from=service.what if service else "your shell",
        service=service,
        environment=inherited(variables) | config_home(variables, home),
        imposed=imposed,
    )


def _installed_service() -> Service | None:
    """What would run the server, where none is running."""
    return systemd_unit() or desktop_app()


def installed_as(host: str | None = None) -> Kind:
    """How the server at an address, or else at OLLAMA_HOST, is started."""
    try:
        url = server_url(host)
    except BadInput:
        return Kind.UNKNOWN
    if not is_loopback(url.host):
        return Kind.UNKNOWN
    if service := running_service(url.port):
        return service.kind
    if has_snap():
        return Kind.SNAP
    with suppress(OSError), socket.create_connection((url.host, url.port or 80), timeout=0.2):
        return Kind.UNKNOWN  # a tunnel, or another account's
    return service.kind if (service := _installed_service()) else Kind.SHELL


def served_models(listing: Literal["ps", "tags"]) -> list[str]:
    """What the user's local server has loaded, or has at all. Asking changes nothing there."""
    url = server_url()
    if is_loopback(url.host):
        with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
            answer = httpx.get(url.join(f"/api/{listing}"), timeout=2, trust_env=False).json()
            return [model["name"] for model in answer["models"]]
    return []


def _program(given: str | Path | None, service: Service | None, progress: Progress) -> Path:
    if given:
        found = shutil.which(str(Path(given).expanduser().absolute())) or shutil.which(str(given))
        if not found:
            raise BadInput(f"{given} is not a program. Give --ollama the path of `ollama`.")
        return Path(found).absolute()
    for candidate in (service and service.program, "ollama", *APP_PROGRAMS):
        if candidate and (found := shutil.which(str(Path(candidate).expanduser()))):
            return Path(found).absolute()
    try:
        return conda.own_ollama(progress)
    except TunerError as error:
        raise NoPrivateServer("No `ollama` program was found.", str(error)) from error


def library_folders(ollama: Path) -> list[Path]:
    """Where an Ollama may keep its runner and its libraries."""
    folder = ollama.resolve().parent
    # Outside the app, an older Ollama may share its folder with someone else's llama.cpp.
    beside = [folder] if "Ollama.app" in folder.parts else []
    return [folder.parent / "lib" / "ollama", folder / "lib" / "ollama", *beside]
