"""Which GPUs are used, and how the model is divided among them."""

import sys
from dataclasses import replace

from tuner.core.values import Value
from tuner.knobs import gpu_lists
from tuner.knobs.definition import NO_FITTING, Harm, Implies, Knob, Need, Place, Prior, Proposal
from tuner.knobs.facts import Buffers, Facts, Mismatch
from tuner.knobs.offload import PLACEMENT_SPREAD

PARALLEL_SPLITS = ("row", "tensor")
# Cards take whole layers, and the last one also the output layer.
_SPLIT_TOLERANCE = 0.08
_SPLITS = Need(
    "several GPUs, and Ollama 0.30 or later", lambda has: has.llama_server and has.several_gpus
)


def _splits(proposal: Proposal) -> bool:
    changed = proposal.changed
    return changed.get("split_mode") in PARALLEL_SPLITS or bool(changed.get("tensor_split"))


def _uses_several(proposal: Proposal) -> bool:
    return bool(proposal.changed.get("sched_spread")) or _splits(proposal)


# Left to itself Ollama may pick one GPU, and then overrules any split.
_SPREADING = Implies("sched_spread", _splits)


def _gpu_subsets(facts: Facts) -> list[Value]:
    ids = facts.gpu_ids
    return facts.edges.get("gpus", [*ids[:2], ",".join(ids[: len(ids) // 2])])


def _uses_fewer(mismatch: Mismatch) -> bool:
    """Ollama may choose among the GPUs that it sees."""
    used = set(gpu_lists.listed_gpus(mismatch.ran))
    return bool(used) and used <= set(gpu_lists.listed_gpus(mismatch.asked))


def _hides_needed_gpus(proposal: Proposal) -> bool:
    chosen = gpu_lists.chosen_gpus(proposal.changed)
    if chosen and proposal.changed.keys() & {"main_gpu", "tensor_split"}:
        return True  # both count the GPUs that the user's server sees
    return len(chosen) == 1 and _uses_several(proposal)


GPUS = Knob(
    "gpus",
    str,
    Place.SERVER,
    'The NVIDIA GPUs that the server may use, such as `"0,1"`.',
    variable="CUDA_VISIBLE_DEVICES",
    needs=Need("several NVIDIA GPUs", lambda has: has.libraries.count("cuda") > 1),
    auto=_gpu_subsets,
    check=gpu_lists.named_gpus,
    from_buffers=lambda buffers: ",".join(buffers.used_ids),
    tolerates=_uses_fewer,
    excludes=_hides_needed_gpus,
    harm=Harm("hides the other GPUs, so a large model can spill"),
    places=True,
    settled_anew=True,
    prior=Prior(estimated=PLACEMENT_SPREAD),
)

ROCM_GPUS = replace(
    GPUS,
    name="rocm_gpus",
    description='The AMD GPUs that the server may use, such as `"0,1"`.',
    variable="HIP_VISIBLE_DEVICES" if sys.platform == "win32" else "ROCR_VISIBLE_DEVICES",
    # Hiding a card would change which ones the user's numbers mean.
    needs=Need(
        "several AMD GPUs", lambda has: has.libraries.count("rocm") > 1 and not has.amd_by_number
    ),
)


def _other_spreads(facts: Facts) -> list[Value]:
    return [False] if facts.baseline["sched_spread"] else facts.edges.get("sched_spread", [True])


SCHED_SPREAD = Knob(
    "sched_spread",
    bool,
    Place.SERVER,
    "Spreads the model over all GPUs, even where it would fit on fewer.",
    variable="OLLAMA_SCHED_SPREAD",
    needs=Need("several GPUs", lambda has: has.several_gpus),
    auto=_other_spreads,
    from_buffers=lambda buffers: buffers.used_count == len(buffers.weight_bytes) > 1,
    tolerates=lambda mismatch: not mismatch.asked,  # Ollama still takes all the GPUs that it needs
    places=True,
    settled_anew=True,
    prior=Prior(estimated=PLACEMENT_SPREAD),
)


def _is_alone_and_spread(proposal: Proposal) -> bool:
    return proposal.changed.get("main_gpu") is not None and _uses_several(proposal)


MAIN_GPU = Knob(
    "main_gpu",
    int,
    Place.REQUEST,
    "The one GPU that runs the model, counted from 0.",
    needs=_SPLITS,
    minimum=0,
    auto=lambda facts: facts.edges.get("main_gpu", [0, 1]),
    excludes=_is_alone_and_spread,
    places=True,
    settled_anew=True,
    prior=Prior(estimated=PLACEMENT_SPREAD),
)


def _splits_tensors(proposal: Proposal) -> bool:
    return proposal.changed.get("split_mode") == "tensor"


SPLIT_MODE = Knob(
    "split_mode",
    str,
    Place.SERVER,
    "Whether the GPUs take whole layers in turn (`layer`), or share each one (`row`, `tensor`).",
    variable="LLAMA_ARG_SPLIT_MODE",
    needs=_SPLITS,
    values=("layer", "row", "tensor"),
    auto=lambda facts: ["layer", "tensor"],  # `row` no longer loads on CUDA or ROCm
    # Ollama leaves flash attention off on some devices, unless it is told otherwise.
    implies=(Implies("flash_attention", _splits_tensors, trusts_default=True), _SPREADING),
    places=True,
    pins=lambda mode: mode in PARALLEL_SPLITS,
    harm=replace(NO_FITTING, when=lambda mode: mode in PARALLEL_SPLITS),
    prior=Prior(0.4, 0.4),  # it hangs on the links between the cards, which nothing here knows
)


def _split_if_taken(buffers: Buffers) -> Value:
    count = len(buffers.weight_bytes)
    asked = [*gpu_lists.proportions(buffers.config), *[0.0] * count][:count]
    taken = sum(asked) > 0 and all(
        abs(held / buffers.all_weight_bytes - part / sum(asked)) < _SPLIT_TOLERANCE
        for held, part in zip(buffers.weight_bytes, asked, strict=True)
    )
    return buffers.config.get("tensor_split") if taken else None


def _cannot_be_confirmed(proposal: Proposal) -> bool:
    """Where tensors are split, the log shows one card's share only."""
    is_named = bool(proposal.changed.get("tensor_split"))
    return is_named and proposal.config.get("split_mode") == "tensor"


TENSOR_SPLIT = Knob(
    "tensor_split",
    str,
    Place.SERVER,
    'Each GPU\'s share of the weights, such as `"3,1"`.',
    variable="LLAMA_ARG_TENSOR_SPLIT",
    needs=_SPLITS,
    auto=lambda facts: facts.edges.get("tensor_split", []),
    check=gpu_lists.checked_proportions,
    from_buffers=_split_if_taken,
    implies=(_SPREADING,),
    excludes=_cannot_be_confirmed,
    places=True,
    settled_anew=True,
    pins=bool,
    harm=NO_FITTING,
    prior=Prior(estimated=PLACEMENT_SPREAD),
)
