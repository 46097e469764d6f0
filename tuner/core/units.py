"""Sizes and durations as people write them."""

import re

from tuner.core.errors import BadInput

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def show_bytes(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def show_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def parse_duration(text: str) -> float:
    part = r"(\d+(?:\.\d+)?) *([smhd]|$) *"
    cleaned = text.strip().lower()
    if not re.fullmatch(f"(?:{part})+", cleaned):
        raise BadInput(f"{text!r} is not a duration. Write it like 90s, 30m or 1h30m.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, cleaned))
