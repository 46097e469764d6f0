"""Temporary aliases for `tuner.servers.warm_up`."""

from tuner.servers.warm_up import SlowWarmUp

__all__ = ["SlowWarmUp"]
