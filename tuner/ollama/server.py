"""Temporary aliases for `tuner.ollama.process`."""

from tuner.ollama.process import ServerProcess as Server
from tuner.ollama.process import free_port

__all__ = ["Server", "free_port"]
