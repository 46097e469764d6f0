"""Estimates for a study's configurations, corrected by the loads that were observed."""

import math
from dataclasses import dataclass, replace
from statistics import fmean

from tuner.core.outcome import Outcome, Status
from tuner.core.sizing import DRIVER_BYTES, MIB, USUAL_MARGIN_MIB, Card, Sizing, Weights
from tuner.core.values import Config
from tuner.estimate.memory import Settings, scratch_bytes
from tuner.estimate.placement import Placement, PlacementRequest, place
from tuner.knobs import config as configs
from tuner.knobs.drafting import SIBLING_TOKENS
from tuner.knobs.gpu_lists import chosen_gpus, names_gpu, proportions
from tuner.knobs.multi_gpu import PARALLEL_SPLITS

# Compute buffers in published logs are within this share of the estimate, or nearly so.
_COMPUTE_ERROR = 0.6
_WEIGHTS_ERROR = 0.03  # of weights that aren't built yet
_EVEN = (1.0,) * 64
_ROUNDING = 64 * MIB  # Ollama logs tenths of a GiB


def settings_of(config: Config, engine: str) -> Settings:
    return Settings(
        context=int(config.get("num_ctx") or 4096),
        batch=int(config.get("num_batch") or 512),
        slots=int(config.get("num_parallel") or 1),
        cache_type=str(config.get("kv_cache_type") or "f16"),
        flash_attention=config.get("flash_attention") is not False,
        engine=engine,
        draft_tokens=_draft_tokens(config),
        whole_windows=bool(config.get("swa_full")),
    )


def _draft_tokens(config: Config) -> int:
    if config.get("draft_model"):
        return int(config.get("draft_depth") or SIBLING_TOKENS)
    return int(config.get("draft_num_predict") or 0)


def request_of(config: Config) -> PlacementRequest:
    layers = config.get("num_gpu")
    return PlacementRequest(
        layers=int(layers) if isinstance(layers, int) and layers >= 0 else None,
        cpu_experts=int(config.get("cpu_moe_layers") or 0) or None,
        # A tensor split is even unless told otherwise, whatever the cards' sizes.
        proportions=proportions(config) or _EVEN * (config.get("split_mode") == "tensor"),
        spread=bool(config.get("sched_spread")),
        parallel=config.get("split_mode") in PARALLEL_SPLITS,
    )


@dataclass(frozen=True)
class Spare:
    """Bytes that stay free on the fullest card."""

    cautious: float
    likely: float
    at_most: float


@dataclass(frozen=True)
class _Seen:
    placement: Placement
    surprise: float  # bytes a card that stayed free beyond the estimate
    failed: bool = False  # then the surprise was this or worse


class Fit:
    """Takes configurations in which what the baseline ran with stands for each None."""

    def __init__(self, sizing: Sizing, defaults: Config) -> None:
        self.sizing, self._defaults = sizing, defaults
        self._placements: dict[object, Placement] = {}
        self._seen: dict[str, _Seen] = {}

    def placement(self, config: Config) -> Placement | None:
        sizing = self.sizing
        config = self._defaults | {n: v for n, v in config.items() if v is not None}
        if not (weights := sizing.weights.get(str(config["quantization"]))):
            return None
        asked = self._settings(config, weights), self._cards(config), request_of(config)
        draft = sizing.draft_models.get(str(config.get("draft_model")), weights.draft)
        projector = 0 if config.get("projector_on_gpu") is False else weights.projector
        if (key := (config["quantization"], draft, projector, *asked)) not in self._placements:
            attached = replace(weights, draft=draft, projector=projector)
            self._placements[key] = place(sizing.shape, attached, *asked)
        return self._placements[key]

    def observe(self, config: Config, outcome: Outcome) -> None:
        if (shares := outcome.memory.shares) and outcome.status is not Status.OUT_OF_MEMORY:
            # The log gives a card's whole id, and a configuration only its start.
            cards = self.sizing.cards
            used = (c for c in cards if any(names_gpu(c.id, s.id) for s in shares))
            ids = ",".join(card.id for card in used)
            as_run: Config = config | outcome.effective | {"gpus": ids, "sched_spread": True}
            placement = self.placement(as_run | {"main_gpu": None})
            if placement and len(placement.shares) == len(shares):
                # Weights are left out, since only the log knows which of them were placed.
                spare = fmean(share.spare_bytes + share.weight_bytes for share in shares)
                expected = fmean(_spares(placement)) + fmean(s.weights for s in placement.shares)
                self._seen[configs.key(config)] = _Seen(placement, spare - expected)
        elif outcome.status is Status.OUT_OF_MEMORY and configs.runs_tight(config):
            placement = self.placement(config)
            if placement and placement.shares:
                self._seen[configs.key(config)] = _Seen(placement, -min(_spares(placement)), True)

    def spare(self, config: Config) -> Spare:
        placement = self.placement(config)
        if not placement or not placement.shares:
            return Spare(math.inf, math.inf, math.inf)
        spares, weights = _spares(placement), placement.weights
        # The runner may cut one layer to either side of where this does.
        evened = min(min(spares) + max(weights.layers), fmean(spares))
        evened += _ROUNDING + _WEIGHTS_ERROR * weights.total / len(spares) * (not weights.exact)

        def doubt(seen: _Seen) -> float:
            other_cards = {s.card for s in seen.placement.shares} != {
                s.card for s in placement.shares
            }
            unlike = abs(_compute(placement) - _compute(seen.placement))
            if placement.settings.flash_attention != seen.placement.settings.flash_attention:
                unlike = max(_compute(placement), _compute(seen.placement))
            return _COMPUTE_ERROR * unlike + DRIVER_BYTES * other_cards

        loads = [seen for seen in self._seen.values() if not seen.failed]
        likely, at_most = 0.0, _COMPUTE_ERROR * _compute(placement) + DRIVER_BYTES
        if nearest := min(loads, key=doubt, default=None):
            likely, at_most = nearest.surprise, nearest.surprise + doubt(nearest)
        caution = (at_most - likely) / 2 + max(weights.layers) / 4 * (len(spares) > 1)
        for seen in self._seen.values():
            if seen.failed:
                at_most = min(at_most, seen.surprise + doubt(seen))
                likely = min(likely, seen.surprise + doubt(seen) / 2)
        if not (placement.whole or configs.pins_placement(config)):
            # Ollama fills the cards to the margin by its own figures, or to a layer short of it.
            kept = placement.settings.margin_mib * MIB - _unlogged(placement) + _ROUNDING / 2
            return Spare(kept + likely, kept + likely, kept + at_most + max(weights.layers))
        return Spare(min(spares) + likely - caution, min(spares) + likely, evened + at_most)

    def _settings(self, config: Config, weights: Weights) -> Settings:
        sizing, margin = self.sizing, config.get("fit_margin")
        # Unless one is set, Ollama widens the margin by the projector, wherever that then runs.
        usual = USUAL_MARGIN_MIB + weights.projector // MIB
        return replace(
            settings_of(config, sizing.engine),
            margin_mib=usual if margin is None else int(margin),
            cache_scale=sizing.cache_scale,
            compute_scale=sizing.compute_scale,
        )

    def _cards(self, config: Config) -> tuple[Card, ...]:
        cards, main = self.sizing.cards, config.get("main_gpu")
        if wanted := chosen_gpus(config):
            # The user's own setting may number them instead, and then all here are meant.
            named = (c for c in cards if any(names_gpu(word, c.id) for word in wanted))
            cards = tuple(named) or cards
        return cards[main : main + 1] or cards if isinstance(main, int) else cards


def _spares(placement: Placement) -> list[float]:
    unlogged = _unlogged(placement)
    return [share.card.memory_bytes - share.bytes - unlogged for share in placement.shares]


def _unlogged(placement: Placement) -> float:
    return DRIVER_BYTES + scratch_bytes(placement.shape, placement.settings)


def _compute(placement: Placement) -> float:
    return max(share.compute for share in placement.shares)
