"""Evidence that several workers gather at the same time."""

from typing import Any

Stored = dict[str, Any]

_BY_CONFIGURATION = ("drifts", "unmeasurable", "checks", "failures")


def merged(theirs: Stored, before: Stored, ours: Stored) -> Stored:
    """What is stored now, with all that we have changed since it was `before`."""
    if theirs["reference"] != ours["reference"] and ours["reference"] and theirs["reference"]:
        # Drifts from different references can't be compared.
        if ours["reference"] == before["reference"]:
            ours = ours | {"drifts": before["drifts"]}
        else:
            theirs = theirs | {"drifts": {}}
    result = _patched(theirs, before, ours)
    for name in _BY_CONFIGURATION:
        result[name] = _patched(theirs[name], before[name], ours[name])
    return result


def _patched(theirs: Stored, before: Stored, ours: Stored) -> Stored:
    removed = before.keys() - ours.keys()
    changed = {n: value for n, value in ours.items() if n not in before or before[n] != value}
    return {name: value for name, value in theirs.items() if name not in removed} | changed
