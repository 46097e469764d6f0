"""How the server works on several requests at once."""

from tuner.knobs.definition import Knob, Place
from tuner.knobs.facts import Facts


def _slot_counts(facts: Facts) -> list[int]:
    """A slot beyond the clients stays empty."""
    doublings = (1 << shift for shift in range(facts.clients.bit_length()))
    return list(dict.fromkeys([*doublings, facts.clients]))


NUM_PARALLEL = Knob(
    "num_parallel",
    int,
    Place.SERVER,
    "The requests that the model answers at once, each with a context of its own.",
    variable="OLLAMA_NUM_PARALLEL",
    auto=_slot_counts,
    flags=("-np", "--parallel"),
    always_read=True,
    takes_memory=True,
)
