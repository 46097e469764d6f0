"""How long a call takes. An answer waits for memory, and a prompt mostly for arithmetic."""

import math
from collections import defaultdict
from dataclasses import dataclass

from tuner.core.sizing import OLLAMA_ENGINE, Card, Shape
from tuner.estimate.memory import cell_bytes
from tuner.estimate.placement import Placement
from tuner.estimate.weights import layer_parameters

# The median error, and the one that nine in ten stay under: `python -m benchmarks.gpu.accuracy`.
ANSWER_ERROR, PROMPT_ERROR = (0.075, 0.28), (0.18, 0.58)
# Assumed, not fitted: no published series has them.
MAIN_MEMORY_GB_S = 60.0  # nominal, for two channels
_MAIN_MEMORY_COST = 1.5
_BUS_GB_S = 12.0
_CORE_TFLOPS = 0.05
_EXCHANGE_SECONDS = 30e-6  # for each layer and further card, where all work on it together
_HALF_SPEED_BATCH = 115  # from the batch sizes in llama.cpp's tools/llama-bench/README.md
_SMALLEST_SENT_BATCH = 32  # from here on a GPU computes the layers that main memory holds


@dataclass(frozen=True)
class Constants:
    """The same for all cards. Times are linear in all but `overlap`, so least squares fits them."""

    # Multiples of the time that the nominal bandwidth would take.
    gddr: float = 1.08
    hbm: float = 1.71
    cache: float = 3.03
    layer_seconds: float = 107e-6
    # For the prompt: multiples of nominal arithmetic, then of nominal memory traffic.
    arithmetic: float = 1.42
    scores: float = 5.43
    unpacking: float = 2.04
    overlap: float = 0.8  # of what a perfect pipeline across cards would save


@dataclass(frozen=True)
class Host:
    cores: int = 8
    bandwidth: float = MAIN_MEMORY_GB_S


@dataclass(frozen=True)
class Speed:
    prompt_seconds: float
    token_seconds: float
    spill_seconds: float  # the part of a token's time that main memory takes

    def call_seconds(self, answer_tokens: int) -> float:
        return self.prompt_seconds + self.token_seconds * max(answer_tokens - 1, 0)


def speed(
    placement: Placement,
    prompt_tokens: int,
    answer_tokens: int,
    host: Host | None = None,
    constants: Constants | None = None,
) -> Speed | None:
    """None where a card's bandwidth or arithmetic is unknown."""
    if not all(share.card.bandwidth and share.card.tflops for share in placement.shares):
        return None
    host, constants = host or Host(), constants or Constants()
    token = spill = 0.0
    for card, (weights, cache) in _read(placement, prompt_tokens + answer_tokens / 2).items():
        if card is None:
            spill = _MAIN_MEMORY_COST * (weights + cache) / (host.bandwidth * 1e9)
        else:
            token += weights * _byte_seconds(card, constants)
            token += constants.cache * cache / _bytes_a_second(card)
    token += constants.layer_seconds * placement.shape.layers
    if placement.parallel:
        token += _EXCHANGE_SECONDS * placement.shape.layers * (len(placement.shares) - 1)
    return Speed(_prompt(placement, prompt_tokens, host, constants), token + spill, spill)


def cpu_token_seconds(weight_bytes: int, layers: int) -> float:
    """On a usual desktop, if each token reads all the weights."""
    reading = _MAIN_MEMORY_COST * weight_bytes / (MAIN_MEMORY_GB_S * 1e9)
    return reading + Constants().layer_seconds * layers


def answer_limit(placement: Placement, context: float) -> float | None:
    """Tokens a second at nominal bandwidth, which only speculation can beat. None on a spill."""
    if not placement.whole or not all(share.card.bandwidth for share in placement.shares):
        return None
    read = _read(placement, context)
    return 1 / sum(sum(read[card]) / _bytes_a_second(card) for card in read if card)


def _bytes_a_second(card: Card) -> float:
    return (card.bandwidth or 0) * 1e9


def _byte_seconds(card: Card, constants: Constants) -> float:
    return (constants.hbm if card.hbm else constants.gddr) / _bytes_a_second(card)


def _cards(placement: Placement) -> dict[int, Card]:
    """By layer. Cards that work together are one, which goes at the slowest one's pace."""
    shares = placement.shares
    if not placement.parallel or not shares:
        return {layer: share.card for share in shares for layer in share.layers}
    total = sum(share.weights for share in shares)
    bandwidth = min((s.card.bandwidth or 0) * total / s.weights for s in shares)
    tflops = min((s.card.tflops or 0) * total / s.weights for s in shares)
    return dict.fromkeys(shares[0].layers, Card("", 0, bandwidth, tflops, shares[0].card.hbm))


def _seen(shape: Shape, layer: int, context: float) -> float:
    return min(context, shape.window) if shape.slides(layer) else context


def _read(placement: Placement, context: float) -> dict[Card | None, list[float]]:
    """The bytes of weights and of cache that one token reads. None stands for main memory."""
    shape, weights, cards = placement.shape, placement.weights, _cards(placement)
    read: dict[Card | None, list[float]] = defaultdict(lambda: [0, 0])
    used = shape.experts_used / shape.experts if shape.experts else 0
    for layer, (size, experts) in enumerate(zip(weights.layers, weights.experts, strict=True)):
        card, cell = cards.get(layer), cell_bytes(shape, layer, placement.settings.cache_type)
        read[card][0] += size - experts
        read[card][1] += cell * _seen(shape, layer, context)
        read[card if layer >= placement.cpu_experts else None][0] += experts * used
    read[cards.get(shape.layers)][0] += weights.output
    return read


def _prompt(placement: Placement, tokens: int, host: Host, constants: Constants) -> float:
    shape, weights, settings = placement.shape, placement.weights, placement.settings
    batches, cards = math.ceil(tokens / settings.batch), _cards(placement)
    child = next(iter(cards.values()), None) if settings.batch >= _SMALLEST_SENT_BATCH else None
    seconds, idling = (
        0.0,
        (1 + _HALF_SPEED_BATCH * batches / tokens) / (1 + _HALF_SPEED_BATCH / 512),
    )
    for layer, size in enumerate(weights.layers):
        dense, routed = layer_parameters(shape, layer)
        active = dense + routed * shape.experts_used / max(shape.experts, 1)
        scores = tokens * _seen(shape, layer, tokens / 2) * shape.heads
        flops = 2 * tokens * active + 2 * scores * (shape.key_length + shape.value_length)
        card = cards.get(layer, child)
        if card is None:
            seconds += flops / (host.cores * _CORE_TFLOPS * 1e12)
            continue
        # Weights are read again for each tile of tokens, and unpacked if they are quantized.
        unpacked = 2 * (dense + routed)
        traffic = constants.unpacking * tokens / 512 * (size + unpacked * (size < 0.9 * unpacked))
        traffic += constants.scores * 4 * scores * (not settings.flash_attention)
        arithmetic = constants.arithmetic * flops / ((card.tflops or 0) * 1e12)
        seconds += (arithmetic + traffic * _byte_seconds(card, constants)) * idling
        sent = weights.experts[layer] * (layer < placement.cpu_experts) if layer in cards else size
        seconds += batches * sent / (_BUS_GB_S * 1e9)
    count = len(placement.shares)
    if placement.parallel:
        return seconds + shape.layers * 4 * tokens * shape.embedding / (_BUS_GB_S * 1e9)
    if not placement.whole or settings.engine == OLLAMA_ENGINE:
        return seconds
    # One card starts the next batch while the following card finishes the last.
    return seconds * (1 - constants.overlap * (1 - (batches + count - 1) / (batches * count)))
