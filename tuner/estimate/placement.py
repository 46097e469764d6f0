"""Which layers go on which GPU, and what they take there."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tuner.core.sizing import LLAMA_RUNNER, LLAMA_SERVER, MIB, Card, Shape, Weights
from tuner.estimate.memory import Settings, cache_by_layer, compute_bytes

_MARGIN = 457 * MIB  # what automatic placement leaves free on each GPU, up to 0.24
_PROJECTOR_ROOM = 1024 * MIB
_ALONE = 0.8  # from 0.30 one GPU is chosen where weights and an f16 cache take this share at most


@dataclass(frozen=True)
class PlacementRequest:
    """What the user fixes. The default leaves all to Ollama."""

    layers: int | None = None  # the output layer counts as one
    cpu_experts: int | None = None  # the first layers, whose experts stay in main memory
    proportions: tuple[float, ...] = ()
    spread: bool = False
    parallel: bool = False  # each layer is divided among all cards


@dataclass(frozen=True)
class Share:
    card: Card
    layers: range  # the output layer is number `shape.layers`
    weights: float
    cache: float
    compute: float
    attached: float = 0  # the projector and the draft, which the first card holds

    @property
    def bytes(self) -> float:
        return self.weights + self.cache + self.compute + self.attached


@dataclass(frozen=True)
class Placement:
    shape: Shape
    weights: Weights
    settings: Settings
    shares: tuple[Share, ...]
    cpu_experts: int = 0
    parallel: bool = False

    @property
    def layers(self) -> int:
        return len({layer for share in self.shares for layer in share.layers})

    @property
    def whole(self) -> bool:
        return self.layers > self.shape.layers and not self.cpu_experts

    @property
    def weights_on_cards(self) -> float:
        return sum(share.weights for share in self.shares)

    @property
    def cache_bytes(self) -> float:
        return sum(cache_by_layer(self.shape, self.settings))

    @property
    def host_bytes(self) -> float:
        """What is left for main memory."""
        weights = self.weights
        if not self.shares:
            unused = weights.draft * (not self.settings.draft_tokens)
            compute = compute_bytes(self.shape, self.settings)
            return weights.total - unused + self.cache_bytes + compute
        loaded = sum(weights.layers) + weights.output + weights.embedding + weights.projector
        loaded += weights.draft * bool(self.settings.draft_tokens)
        on_cards = sum(share.bytes - share.compute for share in self.shares)
        return loaded + self.cache_bytes - on_cards


def place(
    shape: Shape,
    weights: Weights,
    settings: Settings,
    cards: Sequence[Card],
    request: PlacementRequest | None = None,
) -> Placement:
    """As Ollama would. What a request fixes is placed whether or not it fits."""
    request, placer = request or PlacementRequest(), _Placer(shape, weights, settings)
    everything = shape.layers + 1
    layers = everything if request.layers is None else min(request.layers, everything)
    if not cards or not layers:
        return Placement(shape, weights, settings, ())
    cards = placer.chosen(cards, layers, request.spread)
    if request != PlacementRequest(spread=request.spread):
        return placer.divided(cards, layers, request, fixed=True)

    def first_that_fits(options: Sequence[tuple[int, int]]) -> Placement | None:
        def trying(option: tuple[int, int]) -> Placement:
            return placer.divided(cards, option[0], PlacementRequest(cpu_experts=option[1]))

        at = bisect_left(options, True, key=lambda option: placer.fits(trying(option)))
        return trying(options[at]) if at < len(options) else None

    # llama-server moves experts out before it moves whole layers.
    experts = shape.layers if shape.experts and settings.engine == LLAMA_SERVER else 0
    return (
        first_that_fits([(everything, out) for out in range(experts + 1)])
        or first_that_fits([(count, experts) for count in range(shape.layers, 0, -1)])
        or Placement(shape, weights, settings, ())
    )


class _Placer:
    def __init__(self, shape: Shape, weights: Weights, settings: Settings) -> None:
        self.shape, self.weights, self.settings = shape, weights, settings
        self.cache = [*cache_by_layer(shape, settings), 0]

    def chosen(self, cards: Sequence[Card], layers: int, spread: bool) -> Sequence[Card]:
        largest = sorted(cards, key=lambda card: -card.memory_bytes)
        if spread or len(cards) == 1:
            return cards
        if self.settings.engine == LLAMA_SERVER:
            cache = sum(cache_by_layer(self.shape, replace(self.settings, cache_type="f16")))
            alone = self.weights.total + cache <= _ALONE * largest[0].memory_bytes
            return largest[:1] if alone else cards
        fewest = (largest[:count] for count in range(1, len(cards)))
        return next(
            (c for c in fewest if self.fits(self.divided(c, layers, PlacementRequest()))), largest
        )

    def fits(self, placement: Placement) -> bool:
        """By Ollama's reckoning, which is not always what the runner then takes."""
        cards, last = len(placement.shares), self.shape.layers
        return all(
            share.weights
            + share.cache
            + share.attached
            + self._reserved(cards, last in share.layers, placement.layers)
            <= share.card.memory_bytes
            for share in placement.shares
        )

    def divided(
        self, cards: Sequence[Card], count: int, request: PlacementRequest, *, fixed: bool = False
    ) -> Placement:
        shape, weights, out = self.shape, self.weights, request.cpu_experts or 0
        sizes = [size - weights.experts[n] * (n < out) for n, size in enumerate(weights.layers)]
        sizes.append(weights.output)
        # Up to 0.24 the output layer is the last to go on a GPU; later it is the first.
        end = shape.layers + (count > shape.layers or self.settings.engine == LLAMA_SERVER)
        layers = range(end - count, end)
        parts = list(request.proportions[: len(cards)]) or [float(c.memory_bytes) for c in cards]
        parts += [0] * (len(cards) - len(parts))
        if request.parallel:
            runs, scales = [layers] * len(cards), [part / sum(parts) for part in parts]
        elif fixed and self.settings.engine == LLAMA_SERVER:
            runs, scales = _runs(layers, range(count), count, parts), [1.0] * len(cards)
        else:
            costs = [sizes[layer] + self.cache[layer] for layer in layers]
            middles = [upto - cost / 2 for upto, cost in zip(accumulate(costs), costs, strict=True)]
            room = [max(part - self._reserved(len(cards), True, count), 1) for part in parts]
            runs, scales = _runs(layers, middles, sum(costs), room), [1.0] * len(cards)
        shares = tuple(
            Share(
                card,
                run,
                sum(sizes[run.start : run.stop]) * scale,
                sum(self.cache[run.start : run.stop]) * scale,
                self._compute(len(cards), shape.layers in run or count <= shape.layers),
            )
            for card, run, scale in zip(cards, runs, scales, strict=True)
            if run and scale
        )
        if shares and (attached := self._attached(shares[0].card, fixed and count <= shape.layers)):
            shares = (replace(shares[0], attached=attached), *shares[1:])
        return Placement(shape, weights, self.settings, shares, out, request.parallel)

    def _attached(self, card: Card, pinned_in_part: bool) -> float:
        projector = self.weights.projector
        if pinned_in_part or projector + _PROJECTOR_ROOM > card.memory_bytes:
            projector = 0  # Ollama then leaves it to the CPU
        return projector + self.weights.draft * bool(self.settings.draft_tokens)

    def _compute(self, cards: int, output: bool) -> float:
        return compute_bytes(self.shape, self.settings, cards, output)

    def _reserved(self, cards: int, output: bool, layers: int) -> float:
        if self.settings.engine != LLAMA_RUNNER:
            is_settable = self.settings.engine == LLAMA_SERVER
            margin = self.settings.margin_mib * MIB if is_settable else _MARGIN
            return margin + self._compute(cards, output)
        # This runner is sized as if it had no flash attention, and with one layer to spare.
        graph = compute_bytes(self.shape, replace(self.settings, flash_attention=False))
        if layers <= self.shape.layers:  # the output layer is then sent over for each batch
            graph = max(graph, self._compute(1, True) + self.weights.output)
        return _MARGIN + graph + self.weights.layers[0] + self.cache[0]


def _runs(layers: range, marks: Sequence[float], total: float, parts: list[float]) -> list[range]:
    """Consecutive runs of layers, cut where their marks pass each part of the total."""
    ends = [bisect_left(marks, total * upto / sum(parts)) for upto in accumulate(parts[:-1])]
    return [layers[a:b] for a, b in zip([0, *ends], [*ends, len(layers)], strict=True)]
