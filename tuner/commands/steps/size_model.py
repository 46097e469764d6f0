"""The model's sizes on the GPUs, corrected by the baseline's load, and what just fits."""

from dataclasses import replace

from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.outcome import Outcome, Status
from tuner.core.quantization import bits
from tuner.core.sizing import Sizing, Weights
from tuner.core.values import Config, Value
from tuner.estimate import weights
from tuner.estimate.edges import CACHE_KNOBS, edges, most_precise_that_fits
from tuner.estimate.fit import Fit, settings_of
from tuner.estimate.memory import cache_by_layer, compute_bytes
from tuner.knobs.context import roomy_context
from tuner.measure.calibration import Calibration
from tuner.measure.headroom import Headroom
from tuner.models.variants import IN_BETWEEN_TYPES
from tuner.ollama.model import Model
from tuner.servers.read_back import Loaded
from tuner.servers.read_back_gpus import cards_of, sized
from tuner.space.spec import Spec


def sizing_and_edges(
    setup: ServerSetup, spec: Spec, found: Calibration, drafts: list[Model]
) -> tuple[Sizing | None, dict[str, list[Value]]]:
    """None without a GPU, and for a file that lacks the figures."""
    loaded, profile = found.loaded, found.profile
    if not (sizing := _sizing(setup, spec, found, drafts)):
        return None, {}
    roomy = roomy_context(profile.context_needed, sizing.shape.trained_context or 2**20)
    roomy = max(roomy, profile.context_floor)
    baseline = found.baseline | {"num_ctx": loaded.context}
    extra: dict[str, Weights] = {}
    if spec.get("quantization") == "auto":
        kinds = filter(setup.server.variants.can_build, IN_BETWEEN_TYPES)
        extra = {kind: _unbuilt(sizing, loaded, kind) for kind in kinds}
        extra = {kind: sizes for kind, sizes in extra.items() if kind not in sizing.weights}
        fit = _fit(setup, replace(sizing, weights=sizing.weights | extra), found)
        best = most_precise_that_fits(fit, baseline, min(roomy, loaded.context or roomy))
        extra = {kind: sizes for kind, sizes in extra.items() if kind == best}
    sizing = replace(sizing, weights=sizing.weights | extra)
    fitting = edges(_fit(setup, sizing, found), baseline, roomy, profile.context_floor)
    return sizing, fitting | {"quantization": list(extra)}


def _sizing(
    setup: ServerSetup, spec: Spec, found: Calibration, drafts: list[Model]
) -> Sizing | None:
    variants, loaded, profile = setup.server.variants, found.loaded, found.profile
    if not loaded.devices or not (own := sized(variants.model.header)):
        return None
    sizing = Sizing(
        own[0],
        {variants.own: _with_attachments(own[1], loaded)},
        cards_of(loaded.devices),
        loaded.engine,
        max(profile.prompt_tokens),
        profile.answer_tokens,
        draft_models={str(d.weights.path): _as_a_draft(d, loaded) for d in drafts},
    )
    asked = spec.get("quantization", [])
    kinds = variants.common() if asked == "auto" else [str(kind) for kind in asked if kind]
    # Weights that aren't built yet have their source's fingerprint.
    sizes, unbuilt = dict(sizing.weights), variants.fingerprint("")
    for kind in kinds:
        at_hand = kind == variants.own or not bits(kind) or variants.fingerprint(kind) != unbuilt
        if at_hand and (known := sized(variants.get(kind).header)):
            sizes[kind] = _with_attachments(known[1], loaded)
        elif bits(kind):
            sizes[kind] = _unbuilt(sizing, loaded, kind)
    return _as_projected(replace(sizing, weights=sizes), loaded)


def _unbuilt(sizing: Sizing, loaded: Loaded, kind: str) -> Weights:
    return _with_attachments(weights.from_shape(sizing.shape, kind), loaded)


def _with_attachments(sizes: Weights, loaded: Loaded) -> Weights:
    """A projector or a draft may have a file of its own."""
    files = map(loaded.model.of_kind, ("projector", "draft"))
    projector, draft = (sum(file.size for file in kind) for kind in files)
    projected = loaded.projection.projector if loaded.projection else 0  # with its buffer
    return replace(
        sizes,
        projector=projected or sizes.projector + projector,
        draft=sizes.draft + draft,
        total=sizes.total + projector + draft,
    )


def _as_a_draft(model: Model, loaded: Loaded) -> int:
    if not (known := sized(model.header)):
        return model.weights.size
    settings = replace(settings_of(loaded.effective, loaded.engine), cache_type="f16")
    buffers = sum(cache_by_layer(known[0], settings)) + compute_bytes(known[0], settings)
    return round(model.weights.size + buffers)


def _as_projected(sizing: Sizing, loaded: Loaded) -> Sizing:
    """llama-server knows every architecture that it runs, and the formulas only the usual ones."""
    if not (projection := loaded.projection):
        return sizing
    # It projects a drafter apart.
    settings = replace(settings_of(loaded.effective, loaded.engine), draft_tokens=0)
    cache = sum(cache_by_layer(sizing.shape, settings))
    compute = compute_bytes(sizing.shape, settings, projection.gpus)
    return replace(
        sizing,
        cache_scale=projection.cache / cache if projection.cache and cache else 1.0,
        compute_scale=projection.compute / compute if projection.compute else 1.0,
    )


def _fit(setup: ServerSetup, sizing: Sizing, found: Calibration) -> Fit:
    loaded = found.loaded
    ran: Config = {name: loaded.effective.get(name) for name in CACHE_KNOBS}
    fit = Fit(sizing, ran)
    headroom = Headroom(setup.server, found.profile, found.baseline, setup.machine.gpus)
    outcome = Outcome(Status.MEASURED, effective=loaded.effective, memory=headroom.memory(loaded))
    fit.observe(found.baseline, outcome)
    return fit
