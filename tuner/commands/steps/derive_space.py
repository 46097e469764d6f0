"""From what a space asks for, and what the first call showed, to the space that is searched."""

from contextlib import suppress

import psutil

from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.outcome import Outcome, Status
from tuner.core.quantization import bits
from tuner.core.sizing import Sizing
from tuner.core.values import Config, Value
from tuner.estimate import weights
from tuner.estimate.edges import CACHE_KNOBS, edges
from tuner.estimate.fit import Fit
from tuner.estimate.speed import cpu_token_seconds
from tuner.knobs.context import roomy_context
from tuner.knobs.facts import Facts
from tuner.measure.calibration import Calibration
from tuner.measure.headroom import Headroom
from tuner.models.variants import COMMON_TYPES, Variants
from tuner.ollama.errors import OllamaError
from tuner.servers.read_back_gpus import cards_of, sized
from tuner.space.candidates import derive
from tuner.space.space import Space
from tuner.space.spec import Spec
from tuner.workload.workload import Workload

_VISION_CONTEXT = 2048  # the least that Ollama gives a model that can see
_SPILL_SLOWNESS = 4  # a spill runs at main memory's pace, which the estimate may overrate


def with_runners(spec: Spec, variants: Variants) -> Spec:
    """Not in the presets, where it would rename the studies of all other models."""
    wanted = variants.runners and spec.get("quantization") == "auto"
    return {"runner": "auto", **spec} if wanted else spec


def with_slots(spec: Spec, workload: Workload) -> Spec:
    """A slot for each conversation is one more way to keep its cache."""
    wanted = workload.conversations.streams > 1 and spec.get("cache_ram") == "auto"
    return {"num_parallel": "auto", **spec} if wanted else spec


def gather_variants(variants: Variants, spec: Spec, pull: bool | None) -> list[str]:
    """The quantizations that the space will hold. Named ones must be at hand or buildable."""
    asked = spec.get("quantization", [])
    if asked == "auto":
        variants.offer_pulls(COMMON_TYPES, pull)
        return variants.common()
    named = [str(choice) for choice in asked if choice is not None]
    variants.offer_pulls(named, pull)
    for choice in named:
        variants.admit(choice)
    return named


def derive_space(
    setup: ServerSetup,
    spec: Spec,
    found: Calibration,
    server_changes: bool,
    cures: Config | None = None,
) -> tuple[Space, list[str]]:
    variants, profile = setup.server.variants, found.profile
    header = variants.model.header
    cures = _holding_the_workload(cures or {}, found)
    sizing = _sizing(setup, spec, found)
    facts = Facts(
        baseline=found.baseline,
        defaults=found.loaded.effective,
        prompt_tokens=max(profile.prompt_tokens),
        context_needed=profile.context_needed,
        context_floor=profile.context_floor,
        trained_context=header.number("context_length") or 2**20,
        layers=header.number("block_count") + 1,
        cores=setup.machine.cores,
        threads=setup.machine.threads,
        quantizations=variants.common(),
        capabilities=found.loaded.capabilities,
        held_by_client=frozenset(setup.server.workload.client_options),
        server_changes=server_changes,
        clients=profile.clients,
        streams=setup.server.workload.conversations.streams,
        free_bytes=psutil.virtual_memory().available,
        slot_bytes=max((found.loaded.memory.model_bytes or 0) - variants.model.weights.size, 0),
        smallest_context=_VISION_CONTEXT if _sees(setup, found) else 0,
        slow_gpu=cures.get("num_gpu") == 0 or _gpu_is_slow(found),
        cures=cures,
        repeated_share=found.repeated_share,
        spilled_experts=bool(found.loaded.memory.spilled_experts),
        runners=tuple(variants.runners),
        gpu_ids=tuple(card.id for card in cards_of(found.loaded.devices)),
        sizing=sizing,
        edges=_edges(setup, sizing, found) if sizing else {},
    )
    return derive(spec, facts)


def _holding_the_workload(cures: Config, found: Calibration) -> Config:
    """The diagnosis chose its context before the prompt was counted."""
    if "num_ctx" not in cures:
        return cures
    profile, own = found.profile, found.loaded.context or 0
    needed = max(roomy_context(profile.context_needed, own), profile.context_floor)
    size = max(int(cures["num_ctx"] or 0), needed)
    others = {name: value for name, value in cures.items() if name != "num_ctx"}
    return others | {"num_ctx": size} if size < own else others


def _sees(setup: ServerSetup, found: Calibration) -> bool:
    with suppress(OllamaError):  # the baseline's timing reports a server that has failed
        shown = setup.server.client.show(found.loaded.name)
        return "vision" in (shown.get("capabilities") or [])
    return False


def _gpu_is_slow(found: Calibration) -> bool:
    """Whether the CPU alone might be faster, as beside an integrated or an emulated GPU."""
    loaded, model = found.loaded, found.loaded.model
    placed = int(loaded.effective.get("num_gpu") or 0)
    size = sum(model.header.sizes.values()) or model.weights.size
    if not placed or size > psutil.virtual_memory().available:
        return False
    is_whole = placed > model.header.number("block_count") and not loaded.memory.spilled_experts
    expected = cpu_token_seconds(size, model.header.number("block_count"))
    return found.token_seconds > expected * (1 if is_whole else _SPILL_SLOWNESS)


def _sizing(setup: ServerSetup, spec: Spec, found: Calibration) -> Sizing | None:
    variants, loaded, profile = setup.server.variants, found.loaded, found.profile
    if not loaded.devices or not (own := sized(variants.model.header)):
        return None
    asked = spec.get("quantization", [])
    kinds = variants.common() if asked == "auto" else [str(kind) for kind in asked if kind]
    # Weights that aren't built yet have their source's fingerprint.
    sizes, unbuilt = {variants.own: own[1]}, variants.fingerprint("")
    for kind in kinds:
        at_hand = kind == variants.own or not bits(kind) or variants.fingerprint(kind) != unbuilt
        if at_hand and (known := sized(variants.get(kind).header)):
            sizes[kind] = known[1]
        elif bits(kind):
            sizes[kind] = weights.from_shape(own[0], kind)
    cards = cards_of(loaded.devices)
    return Sizing(
        own[0], sizes, cards, loaded.engine, max(profile.prompt_tokens), profile.answer_tokens
    )


def _edges(setup: ServerSetup, sizing: Sizing, found: Calibration) -> dict[str, list[Value]]:
    loaded, profile = found.loaded, found.profile
    ran: Config = {name: loaded.effective.get(name) for name in CACHE_KNOBS}
    fit = Fit(sizing, ran)
    memory = Headroom(setup.server, profile, found.baseline, setup.machine.gpus).memory(loaded)
    fit.observe(found.baseline, Outcome(Status.MEASURED, effective=loaded.effective, memory=memory))
    roomy = roomy_context(profile.context_needed, sizing.shape.trained_context or 2**20)
    baseline = found.baseline | {"num_ctx": loaded.context}
    return edges(fit, baseline, max(roomy, profile.context_floor), profile.context_floor)
