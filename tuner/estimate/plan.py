"""What fits on some cards, how long a call would take there, and what limits it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tuner.core.sizing import DRIVER_BYTES, GIB, SPARE_BYTES, Card, Shape, Weights
from tuner.estimate.memory import Settings, scratch_bytes
from tuner.estimate.placement import Placement, PlacementRequest, place
from tuner.estimate.speed import Host, answer_limit, speed

CONTEXT_STEP = 256


@dataclass(frozen=True)
class Question:
    cards: Sequence[Card]
    host: Host
    memory_bytes: int | None  # main memory; None for a machine that is only described
    settings: Settings
    prompt_tokens: int
    answer_tokens: int


@dataclass(frozen=True)
class Estimate:
    """For one quantization. None is unknown."""

    quantization: str
    fits: bool | None = None  # wholly on the GPUs, or in main memory where there are none
    weights_gib: float | None = None
    kv_gib: float | None = None
    compute_gib: float | None = None
    main_memory_gib: float | None = None
    layers_on_gpu: int | None = None
    layers_by_gpu: list[int] | None = None
    gib_by_gpu: list[float] | None = None
    expert_layers_on_cpu: int | None = None
    needs_num_gpu: bool = False  # it fits, but not within the margin that Ollama keeps by itself
    largest_context: int | None = None  # that fits
    prefill_tps: float | None = None
    decode_tps: float | None = None
    decode_limit_tps: float | None = None  # at nominal bandwidth
    prompt_seconds: float | None = None
    answer_seconds: float | None = None
    seconds: float | None = None
    limit: str = "unknown"  # or capacity, spill, bandwidth or arithmetic


@dataclass(frozen=True)
class Plan:
    model: str
    architecture: str
    shape: Shape | None
    question: Question
    chosen: Estimate
    compared: list[Estimate]  # most precise first


def estimate(shape: Shape, weights: Weights, quantization: str, question: Question) -> Estimate:
    def placed(context: int) -> tuple[Placement, bool]:
        return _best(shape, weights, replace(question.settings, context=context), question.cards)

    def fits(placement: Placement) -> bool:
        return placement.whole if question.cards else _held(placement, question)

    placement, forced = placed(question.settings.context)
    contexts = range(CONTEXT_STEP, shape.trained_context + 1, CONTEXT_STEP)
    fitting = bisect_left(contexts, True, key=lambda context: not fits(placed(context)[0]))
    sized = Estimate(
        quantization,
        fits=fits(placement),
        weights_gib=_gib(weights.total),
        kv_gib=_gib(placement.cache_bytes),
        compute_gib=_gib(sum(share.compute for share in placement.shares)),
        main_memory_gib=_gib(placement.host_bytes),
        layers_on_gpu=placement.layers,
        layers_by_gpu=[len(share.layers) for share in placement.shares],
        gib_by_gpu=[_gib(share.bytes) for share in placement.shares],
        expert_layers_on_cpu=placement.cpu_experts if placement.shares else 0,
        needs_num_gpu=forced,
        largest_context=fitting * CONTEXT_STEP,
    )
    prompt, answer = question.prompt_tokens, question.answer_tokens
    if not _held(placement, question):
        return replace(sized, limit="capacity")
    if not (pace := speed(placement, prompt, answer, question.host)):
        return sized
    whole = pace.call_seconds(answer)
    limit = "arithmetic" if pace.prompt_seconds > whole / 2 else "bandwidth"
    ceiling = answer_limit(placement, prompt + answer / 2)
    return replace(
        sized,
        prefill_tps=_rounded(prompt / pace.prompt_seconds),
        decode_tps=_rounded(1 / pace.token_seconds),
        decode_limit_tps=ceiling and _rounded(ceiling),
        prompt_seconds=_rounded(pace.prompt_seconds),
        answer_seconds=_rounded(whole - pace.prompt_seconds),
        seconds=_rounded(whole),
        limit=limit if sized.fits else "spill",
    )


def _best(
    shape: Shape, weights: Weights, settings: Settings, cards: Sequence[Card]
) -> tuple[Placement, bool]:
    """Ollama's own placement, or, with True, all layers on the GPUs where only that fits."""
    automatic = place(shape, weights, settings, cards)
    if automatic.whole or not cards:
        return automatic, False
    forced = place(shape, weights, settings, cards, PlacementRequest(layers=shape.layers + 1))
    margin = DRIVER_BYTES + SPARE_BYTES + scratch_bytes(shape, settings)
    fits = all(share.bytes + margin <= share.card.memory_bytes for share in forced.shares)
    return (forced, True) if fits else (automatic, False)


def _held(placement: Placement, question: Question) -> bool:
    return question.memory_bytes is None or placement.host_bytes <= question.memory_bytes


def _gib(size: float) -> float:
    return round(size / GIB, 3)


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
