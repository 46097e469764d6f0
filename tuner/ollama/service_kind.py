"""The ways in which people run their own Ollama."""

from enum import StrEnum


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
