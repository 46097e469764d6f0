"""Evidence that several workers gather at the same time."""

from dataclasses import replace
from typing import Any

from tuner.study.evidence import Evidence

_BY_CONFIGURATION = ("drifts", "unmeasurable", "checks", "failures", "sanity", "harms")


def merged(theirs: Evidence, before: Evidence, ours: Evidence) -> Evidence:
    """What is stored now, with all that we have changed since it was `before`."""
    if ours.reference and theirs.reference and theirs.reference != ours.reference:
        # Drifts from different references can't be compared.
        if ours.reference == before.reference:
            ours = replace(ours, drifts=before.drifts)
        else:
            theirs = replace(theirs, drifts={})
    fields = _patched(vars(theirs), vars(before), vars(ours))
    for name in _BY_CONFIGURATION:
        fields[name] = _patched(getattr(theirs, name), getattr(before, name), getattr(ours, name))
    return Evidence(**fields)


def _patched(
    theirs: dict[str, Any], before: dict[str, Any], ours: dict[str, Any]
) -> dict[str, Any]:
    removed = before.keys() - ours.keys()
    changed = {n: value for n, value in ours.items() if n not in before or before[n] != value}
    return {name: value for name, value in theirs.items() if name not in removed} | changed
