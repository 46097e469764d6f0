"""What a load has beside the model: a drafter, and a projector."""

from dataclasses import replace

from tuner.core.sizing import LLAMA_RUNNER, LLAMA_SERVER, MIB, OLLAMA_ENGINE
from tuner.core.values import Config
from tuner.ollama.log import events as e
from tuner.ollama.log.allocation import Held


def drafting(events: e.Events) -> Config:
    launch = events.last(e.Launched)
    if launch and launch.engine in (LLAMA_RUNNER, OLLAMA_ENGINE):
        return {"speculation": "none", "draft_num_predict": 0}
    kinds, found = [drafter.kind for drafter in events.of(e.Drafter)], Config()
    has_drafter = _has_drafter(events)
    if kinds:
        found["speculation"] = next((k for k in kinds if k.startswith("ngram")), "none")
    if launch and launch.engine == LLAMA_SERVER:
        if not launch.draft_tokens or has_drafter:
            found["draft_num_predict"] = launch.draft_tokens
        elif kinds:
            found["draft_num_predict"] = 0
        if kinds and not launch.draft_tokens and (file := events.last(e.DraftFile)):
            found["draft_model"] = file.path if has_drafter else None
    if limits := events.last(e.DraftLimits):
        found["draft_cutoff"] = f"{limits.cutoff:g}"
        if found.get("draft_model"):
            found["draft_depth"] = limits.tokens
    return found


def _has_drafter(events: e.Events) -> bool:
    return any(drafter.kind.startswith("draft") for drafter in events.of(e.Drafter))


def room(events: e.Events) -> Config:
    """The logged margin includes what a projector or a drafter takes, and then tells nothing."""
    if events.last(e.ProjectorOnCpu) or events.last(e.ProjectorOnGpu):
        return {"projector_on_gpu": not events.last(e.ProjectorOnCpu)}
    is_widened = any(map(events.last, (e.ProjectorSize, e.DraftFile, e.DraftLimits)))
    is_widened |= _has_drafter(events)
    margins = events.of(e.Margin)
    return {"fit_margin": margins[0].bytes // MIB} if margins and not is_widened else {}


def with_projector(held: dict[str, Held] | None, events: e.Events) -> dict[str, Held] | None:
    """It goes to the first GPU, and has no lines among the buffers."""
    size, is_there = events.last(e.ProjectorSize), events.last(e.ProjectorOnGpu)
    if not held or events.last(e.ProjectorOnCpu) or not (size or is_there):
        return held
    device, first = next(iter(held.items()))
    total = first.total + size.bytes if first.total and size and is_there else None
    return held | {device: replace(first, total=total)}
