"""Temporary aliases for `tuner.servers.placed`."""

from tuner.servers.placed import cards_of, limit_of, sized, unlogged_bytes, with_spare

__all__ = ["cards_of", "limit_of", "sized", "unlogged_bytes", "with_spare"]
