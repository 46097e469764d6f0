"""Which models can serve the requests, and at which levels of thinking."""

from typing import Any

from tuner.core.errors import BadInput
from tuner.ollama.model import Model
from tuner.study.standings import Entrant
from tuner.workload.messages import IMAGE
from tuner.workload.thinking import Level, at_level, names_level
from tuner.workload.workload import Workload

# Releases whose /api/show lists no levels have them only for this architecture.
_LEVELS: dict[str, dict[str, Any]] = {
    "gptoss": {"values": ["low", "medium", "high"], "default": "medium"}
}
_ON_OR_OFF: dict[str, Any] = {"values": [False, True], "default": True}


def entrants_of(
    model: Model, shown: dict[str, Any], workload: Workload, *, is_first: bool
) -> list[Entrant]:
    """`shown` is what /api/show says. BadInput gives the reason why the model can't take part."""
    has = shown.get("capabilities")
    for capability, what in _needs(workload).items():
        if has is not None and capability not in has:
            raise BadInput(f"it can't take {what}")
    usual = _LEVELS.get(model.header.architecture.replace("-", ""), _ON_OR_OFF)
    thinking = shown.get("thinking") or (usual if "thinking" in (has or ()) else {})
    levels: list[Level] = thinking.get("values") or []
    name, digest = model.label, model.digest[:16]
    if not any(levels):
        # Such a model refuses a request that tells it to think.
        is_told = workload.think or any(map(names_level, workload.given))
        return [Entrant(name, digest, False if is_told and not is_first else None)]
    if not is_first:
        return [Entrant(name, digest, level, thinks=True) for level in levels]
    default = thinking.get("default") if workload.think is None else workload.think

    def is_present(level: Level) -> bool:
        return all(
            at_level(request, level) == request if names_level(request) else level == default
            for request in workload.given
        )

    own = next(filter(is_present, levels), None)
    return [Entrant(name, digest, each, True) for each in dict.fromkeys([own, *levels])]


def _needs(workload: Workload) -> dict[str, str]:
    given = workload.given
    needs = {
        ("tools", "tools"): any(request.tools for request in given),
        ("vision", "images"): any(IMAGE in turn.text for r in given for turn in r.turns),
        ("insert", "a suffix"): any(request.payload.get("suffix") for request in given),
    }
    return dict(need for need, applies in needs.items() if applies)
