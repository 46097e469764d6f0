"""Values at the edge of fitting, where a search has most to gain."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from tuner.core.sizing import LLAMA_SERVER, SPARE_BYTES, USUAL_MARGIN_MIB, Card
from tuner.core.values import Config, Value
from tuner.estimate.fit import Fit

# They size the cache, so the edges are sought from what the baseline ran them with.
CACHE_KNOBS = ("num_ctx", "num_parallel", "flash_attention", "kv_cache_type", "draft_num_predict")
_MARGINS = range(USUAL_MARGIN_MIB, 255, -128)  # crashes are reported from 256 MiB down


def edges(fit: Fit, baseline: Config, roomy: int, floor: int) -> dict[str, list[Value]]:
    """Candidates by knob. `roomy` is the smallest usual context, `floor` the least that does."""
    context = int(baseline["num_ctx"] or roomy)
    lean = baseline | {"num_ctx": min(roomy, context), "num_gpu": None}
    squeezed: Config = lean | {"flash_attention": True, "kv_cache_type": "q8_0", "num_batch": 256}
    others = [lean | {"quantization": name} for name in fit.sizing.weights]
    finder, usual = _Finder(fit), [baseline | {"num_gpu": None}, lean, squeezed, *others]
    contexts = [-(-floor // 256) * 256, *range(-(-floor // 1024) * 1024, context, 1024)]
    subsets = finder.subsets([lean, *others])
    drafting = [lean | {"draft_model": file} for file in fit.sizing.draft_models]
    margins = sorted({size for config in (*usual, *drafting) for size in finder.margin(config)})
    leaner = [lean, *(lean | {"fit_margin": size} for size in finder.margin(lean))]
    fitting = [size for config in leaner for size in finder.largest(config, "num_ctx", contexts)]
    found: dict[str, Sequence[Value]] = {
        "num_ctx": [] if finder.whole(baseline) else fitting,
        "fit_margin": margins,
        "num_batch": finder.largest(lean, "num_batch", range(128, 2049, 128), inner=True),
        "num_gpu": sorted({count for config in usual for count in finder.layers(config)}),
        "cpu_moe_layers": sorted({count for config in usual for count in finder.experts(config)}),
        "gpus": [",".join(card.id for card in cards) for cards in subsets],
        "main_gpu": [fit.sizing.cards.index(cards[0]) for cards in subsets if len(cards) == 1],
        "sched_spread": [True] if subsets else [],
        "tensor_split": finder.fastest_first(lean),
    }
    return {name: list(values) for name, values in found.items()}


def most_precise_that_fits(fit: Fit, baseline: Config, context: int) -> str | None:
    """Of all weights that the fit knows, with the narrowest margin that is safe."""
    finder, weights = _Finder(fit), fit.sizing.weights
    for name in sorted(weights, key=lambda name: -weights[name].total):
        config = baseline | {"num_ctx": context, "num_gpu": None, "quantization": name}
        narrowed = (config | {"fit_margin": size} for size in finder.margin(config))
        if finder.whole(next(narrowed, config)):
            return name
    return None


class _Finder:
    def __init__(self, fit: Fit) -> None:
        self.fit, self.cards, self.all = fit, fit.sizing.cards, fit.sizing.shape.layers + 1

    def whole(self, config: Config) -> bool:
        placement = self.fit.placement(config)
        return bool(placement and placement.whole and placement.shares)

    def roomy(self, config: Config) -> bool:
        return self.fit.spare(config).likely >= SPARE_BYTES

    def largest(
        self, config: Config, name: str, values: Sequence[int], *, inner: bool = False
    ) -> list[int]:
        """The largest value at which Ollama by itself keeps all on the GPUs."""
        found = _last(values, lambda value: self.whole(config | {name: value}))
        return [] if inner and found == [values[-1]] else found

    def margin(self, config: Config) -> list[int]:
        """One that puts as much on the GPUs as any that is safe, if that is more."""

        def placed(tried: Config) -> float:
            placement = self.fit.placement(tried)
            return placement.weights_on_cards if placement else 0

        if self.fit.sizing.engine != LLAMA_SERVER or self.whole(config):
            return []
        safe = [size for size in _MARGINS if self.roomy(config | {"fit_margin": size})]
        gains = {size: placed(config | {"fit_margin": size}) - placed(config) for size in safe}
        best = [size for size, gain in gains.items() if gain == max(gains.values()) > 0]
        return best[:2][-1:]  # not quite the widest, as the estimate may be a little low

    def layers(self, config: Config) -> list[int]:
        """The most that fit, where automatic placement stops short of them."""
        automatic = self.fit.placement(config)
        if not automatic or automatic.cpu_experts:
            return []
        counts = range(automatic.layers + 1, self.all + 1)
        return _last(counts, lambda count: self.roomy(config | {"num_gpu": count}))

    def experts(self, config: Config) -> list[int]:
        automatic = self.fit.placement(config)
        counts = range(automatic.cpu_experts - 1 if automatic else 0, 0, -1)
        return _last(counts, lambda count: self.roomy(config | {"cpu_moe_layers": count}))

    def subsets(self, configs: list[Config]) -> list[tuple[Card, ...]]:
        """Each kind of card alone, and the fewest of the fastest, where the model fits on them."""

        def holds(cards: Sequence[Card], config: Config) -> bool:
            ids = ",".join(card.id for card in cards)
            return self.roomy(config | {"gpus": ids, "num_gpu": self.all, "sched_spread": True})

        fastest = sorted(self.cards, key=lambda card: (-(card.bandwidth or 0), -card.memory_bytes))
        kinds = {card.name: card for card in reversed(fastest)}.values()
        found = [[card] for card in kinds if any(holds([card], config) for config in configs)]
        for config in configs:
            counts = range(len(fastest), 0, -1)
            fewest = [fastest[:count] for count in counts if holds(fastest[:count], config)]
            found += fewest[-1:]
        ordered = (tuple(card for card in self.cards if card in cards) for cards in found)
        return [cards for cards in dict.fromkeys(ordered) if len(cards) < len(self.cards)]

    def fastest_first(self, config: Config) -> list[str]:
        """Layers for each card, with as many as fit on one that is faster than the rest."""
        fastest = max(self.cards, key=lambda card: card.bandwidth or 0)
        slower = [card for card in self.cards if card is not fastest]
        if not slower or any(card.bandwidth in (None, fastest.bandwidth) for card in slower):
            return []

        def split(count: int) -> str:
            each = (self.all - count) / sum(card.memory_bytes for card in slower)
            counts = [count if c is fastest else round(each * c.memory_bytes) for c in self.cards]
            return ",".join(map(str, counts))

        even = self.all * fastest.memory_bytes // sum(card.memory_bytes for card in self.cards)
        spread = config | {"sched_spread": True}
        splits = map(split, range(self.all - 1, even + 1, -1))
        return [text for text in splits if self.roomy(spread | {"tensor_split": text})][:1]


def _last(values: Sequence[int], holds: Callable[[int], bool]) -> list[int]:
    """Of values that hold up to some point. Empty if none does."""
    end = bisect_left(values, True, key=lambda value: not holds(value))
    return [values[end - 1]] if end else []
