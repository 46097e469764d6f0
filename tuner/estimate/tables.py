"""The tables in `data/`. Each begins with comments that explain its columns and sources."""

import csv
from importlib.resources import files


def rows(name: str) -> list[dict[str, str]]:
    text = files("tuner.estimate").joinpath("data", f"{name}.csv").read_text(encoding="utf-8")
    return list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))
