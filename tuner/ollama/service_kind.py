"""The ways in which people run their own Ollama."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import PurePosixPath

from tuner.system.quoting import posix_command


class Kind(StrEnum):
    """How a server is started, which decides how its variables are changed."""

    SHELL = "a shell"
    SYSTEMD = "systemd"
    SNAP = "the snap"
    DOCKER = "Docker"
    MAC_APP = "the macOS app"
    HOMEBREW = "Homebrew"
    WINDOWS = "the Windows app"
    UNKNOWN = "unknown"


UNITS = {Kind.SYSTEMD: "ollama", Kind.SNAP: "snap.ollama.listener"}
BREW_RESTART = "brew services restart ollama"
_SNAP_KEYS = (
    *("cuda-visible-devices", "flash-attention", "context-length", "keep-alive", "load-timeout"),
    *("kv-cache-type", "max-queue", "max-loaded-models", "num-parallel", "debug"),
)


def tuned_drop_in(kind: Kind) -> PurePosixPath:
    """Drop-ins apply in the order of their names, so it outranks `systemctl edit`'s."""
    return PurePosixPath(f"/etc/systemd/system/{UNITS[kind]}.service.d/tuned.conf")


def snap_settings(changes: Mapping[str, str | None]) -> list[str]:
    """The snap's wrapper overwrites these variables with its own settings, so those change too."""
    keys = {name.removeprefix("OLLAMA_").lower().replace("_", "-"): name for name in changes}
    pairs = [f"{key}={changes[name] or ''}" for key, name in keys.items() if key in _SNAP_KEYS]
    return [posix_command(["sudo", "snap", "set", "ollama", *pairs])] if pairs else []
