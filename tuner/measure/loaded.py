"""Temporary aliases for `tuner.servers.loaded`."""

from tuner.servers.loaded import Loaded, ignored_knobs

__all__ = ["Loaded", "ignored_knobs"]
