"""Temporary aliases for `tuner.servers.protocol`."""

from tuner.servers.protocol import Server as Rig

__all__ = ["Rig"]
