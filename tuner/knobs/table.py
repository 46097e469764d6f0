"""All knobs, gathered from the files for their subjects."""

from dataclasses import dataclass

from tuner.knobs import (
    attention,
    backend,
    concurrency,
    context,
    cpu,
    drafting,
    experts,
    loading,
    margin,
    multi_gpu,
    offload,
    prompt_cache,
    thinking,
    weights,
)
from tuner.knobs.definition import Harm, Knob, Place

ENV_PREFIX = "env."

# In the order in which users see their knobs.
_SUBJECTS = (
    *(context, offload, margin, cpu, weights, attention),
    *(concurrency, prompt_cache, loading, multi_gpu, experts, backend, drafting, thinking),
)
KNOBS = {
    row.name: row
    for subject in _SUBJECTS
    for row in vars(subject).values()
    if isinstance(row, Knob)
}
BY_VARIABLE = {row.variable: row.name for row in KNOBS.values() if row.variable}
# The knobs that some value of another knob turns on.
IMPLIED = {implied.switch for row in KNOBS.values() for implied in row.implies}


def setting(name: str) -> str:
    """The knob that `env.NAME` is another spelling of, or else the name itself."""
    if name.startswith(ENV_PREFIX):
        return BY_VARIABLE.get(name.removeprefix(ENV_PREFIX), name)
    return name


def knob(name: str) -> Knob:
    """One of the table, or one made for `env.NAME`."""
    if not name.startswith(ENV_PREFIX):
        return KNOBS[name]
    return Knob(
        name,
        str,
        Place.SERVER,
        "Any other variable of the server.",
        variable=name.removeprefix(ENV_PREFIX),
        changes_answers=True,  # nothing is known about it
        harm=Harm("was tried on this model alone"),
    )


@dataclass(frozen=True)
class ManualRow:
    name: str
    place: str
    variable: str  # empty unless it is set in the server
    description: str
    needs: str  # empty where it always applies
    changes_answers: bool


def manual_rows() -> list[ManualRow]:
    return [
        ManualRow(
            name=row.name,
            place=row.place.value,
            variable=row.variable,
            description=row.description,
            needs=row.needs.what if row.needs else "",
            changes_answers=row.changes_answers or row.drafts or row.place is Place.CLIENT,
        )
        for row in KNOBS.values()
    ]
