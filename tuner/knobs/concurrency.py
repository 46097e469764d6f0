"""How the server works on several requests at once."""

from tuner.knobs.definition import Harm, Knob, Place
from tuner.knobs.facts import Facts

MOST_CLIENTS, MOST_CLIENTS_ON_A_GPU = 16, 32


def _slot_counts(facts: Facts) -> list[int]:
    """A slot beyond the clients stays empty, unless it keeps a conversation's cache."""
    doublings = (1 << shift for shift in range(facts.clients.bit_length()))
    if facts.is_batch:
        on_cards = sum(card.memory_bytes for card in facts.sizing.cards) if facts.sizing else 0
        # The user's own number of slots stands for one client, so its neighbour is tried.
        near = (count - (count == facts.baseline["num_parallel"]) for count in doublings)
        room = facts.free_bytes / 2 + on_cards
        return [count for count in near if count > 1 and (count - 1) * facts.slot_bytes < room]
    counts = [*doublings, facts.clients]
    streams = facts.clients * facts.streams
    if (streams - 1) * facts.slot_bytes < facts.free_bytes / 2:
        counts.append(streams)
    return list(dict.fromkeys(counts))


NUM_PARALLEL = Knob(
    "num_parallel",
    int,
    Place.SERVER,
    "The requests that the model answers at once, each with a context of its own.",
    variable="OLLAMA_NUM_PARALLEL",
    auto=_slot_counts,
    flags=("-np", "--parallel"),
    always_read=True,
    keeps_cache=True,
    takes_memory=True,
    harm=Harm("multiplies the memory of the context", "text", lambda slots: slots != 1),
)
