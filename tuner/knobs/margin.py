"""What Ollama keeps free on each GPU when it fits a model there, and what else takes room."""

from tuner.core.sizing import USUAL_MARGIN_MIB
from tuner.core.values import Value
from tuner.knobs.definition import Harm, Knob, Need, Place, Prior, Proposal
from tuner.knobs.facts import Capabilities, Facts
from tuner.knobs.offload import PLACEMENT_SPREAD

_NARROW_MIB = 512  # where nothing can be estimated


def _margins(facts: Facts) -> list[Value]:
    if not facts.is_spilled:
        return []
    return facts.edges.get("fit_margin", [USUAL_MARGIN_MIB, _NARROW_MIB])


def _has_nothing_to_fit(proposal: Proposal) -> bool:
    config = proposal.config
    is_pinned = any(row.pins(config[row.name]) for row in proposal.changed_knobs if row.pins)
    return "fit_margin" in proposal.changed and (is_pinned or int(config.get("num_gpu") or 0) > 0)


FIT_MARGIN = Knob(
    "fit_margin",
    int,
    Place.SERVER,
    "The MiB that Ollama leaves free on each GPU when it places the layers.",
    variable="LLAMA_ARG_FIT_TARGET",
    needs=Need("a GPU, and Ollama 0.30 or later", lambda has: has.llama_server and has.gpu),
    minimum=0,
    auto=_margins,
    excludes=_has_nothing_to_fit,
    places=True,
    prior=Prior(0.2, 0.3, estimated=PLACEMENT_SPREAD),
    harm=Harm(
        "leaves less to spare on the GPU, so a long prompt can run out of memory",
        when=lambda margin: int(margin or 0) < USUAL_MARGIN_MIB,
    ),
    costly_to_keep=True,
)


def _has_idle_projector(has: Capabilities) -> bool:
    return has.llama_server and has.gpu and "projector" in has.model_parts and not has.reads_images


PROJECTOR_ON_GPU = Knob(
    "projector_on_gpu",
    bool,
    Place.SERVER,
    "Keeps the part that reads images on the GPU, where it takes room from the layers.",
    variable="LLAMA_ARG_MMPROJ_OFFLOAD",
    needs=Need(
        "a GPU, a vision model, requests without images, and Ollama 0.30 or later",
        _has_idle_projector,
    ),
    auto=lambda facts: [False] if facts.is_spilled else [],
    places=True,
    prior=Prior(0.1, 0.15, estimated=PLACEMENT_SPREAD),
    harm=Harm("has images read on the CPU, which is slow", "projector", lambda is_on: not is_on),
    costly_to_keep=True,
)
