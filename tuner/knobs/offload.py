"""How much of the model goes to the GPUs."""

from tuner.core.values import Value
from tuner.knobs.definition import Knob, Need, Place, Prior, Proposal
from tuner.knobs.facts import Facts, Mismatch

GPU = Need("a GPU", lambda has: has.gpu, reason="Ollama found no GPU", usual=True)
PLACEMENT_SPREAD = (0.08, 0.06)  # what an estimate of the placement leaves unexplained
AUTOMATIC = -1


def _layer_counts(facts: Facts) -> list[int]:
    automatic = [] if facts.baseline["num_gpu"] in (None, AUTOMATIC) else [AUTOMATIC]
    if facts.slow_gpu:
        return [*automatic, 0]
    if facts.placed >= facts.layers:
        return [*automatic, *facts.edge_counts("num_gpu")]
    if facts.sizing:
        return [*automatic, *sorted({*facts.edge_counts("num_gpu"), facts.layers})]
    # Automatic placement keeps a margin, so a few more layers often fit.
    steps = (1, max(facts.layers // 16, 2), max(facts.layers // 8, 3), facts.layers)
    return [*automatic, *(min(facts.placed + step, facts.layers) for step in steps)]


def _unset_if_automatic(value: Value, facts: Facts) -> Value:
    return None if value == AUTOMATIC and facts.baseline["num_gpu"] is None else value


def _is_automatic_or_all(mismatch: Mismatch) -> bool:
    return int(mismatch.asked or 0) < 0 or mismatch.is_capped_at(mismatch.layers)


def _leaves_nothing_to_place(proposal: Proposal) -> bool:
    others = (row for row in proposal.changed_knobs if row.name != "num_gpu")
    return proposal.config.get("num_gpu") == 0 and any(row.places for row in others)


NUM_GPU = Knob(
    "num_gpu",
    int,
    Place.REQUEST,
    "The layers that go to the GPUs, where -1 leaves the choice to Ollama.",
    needs=GPU,
    minimum=AUTOMATIC,
    auto=_layer_counts,
    check=_unset_if_automatic,
    flags=("--n-gpu-layers",),  # llama-server's -ngl is only a wish
    tolerates=_is_automatic_or_all,
    always_read=True,
    excludes=_leaves_nothing_to_place,
    takes_memory=True,
    places=True,
    settled_anew=True,
    pins=lambda layers: int(layers or 0) > 0,
    prior=Prior(0.2, 0.3, estimated=PLACEMENT_SPREAD),
    costly_to_keep=True,  # a pinned placement can stop fitting
    shared_risk=lambda knows_cores: "forcing layers can exhaust a GPU that others rely on",
)
