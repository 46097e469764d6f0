"""Ways to place a model that add nothing to a gentler way, going by the estimates.

Ollama's own fitting adapts to other programs and contexts, so it is preferred: first as it is,
then with a narrower margin, and only then a fixed placement.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tuner.core.values import Config
from tuner.estimate.fit import Fit
from tuner.knobs import config as configs
from tuner.space.space import Space

_MAKING_ROOM = ("fit_margin", "projector_on_gpu")
_PINNING = ("num_gpu", "cpu_moe_layers")


@dataclass(frozen=True)
class RedundantPlacement:
    space: Space
    fit: Fit
    placed: Mapping[str, int]  # the layers that trials had on the GPUs, by identity
    is_likely_to_run: Callable[[Config], bool]

    def __call__(self, config: Config) -> bool:
        changed = configs.changes(config, self.space.baseline)
        return (
            self._ollama_places_as_many(config, changed)
            or self._makes_unused_room(config, changed)
            or self._a_margin_will_do(config, changed)
        )

    def _ollama_places_as_many(self, config: Config, changed: Config) -> bool:
        layers, automatic = changed.get("num_gpu"), config | {"num_gpu": None}
        if not isinstance(layers, int) or layers < 1:
            return False
        if configs.pins_placement(automatic):
            return layers > self.fit.sizing.shape.layers  # these place all, unless told otherwise
        expected = self.fit.placement(automatic)
        if not expected or expected.cpu_experts:
            return False
        return self.placed.get(self.space.identity(automatic), expected.layers) >= layers

    def _makes_unused_room(self, config: Config, changed: Config) -> bool:
        own = self.space.baseline
        without = (config | {name: own[name]} for name in changed.keys() & _MAKING_ROOM)
        return any(self._places_as_much(other, config) for other in without)

    def _a_margin_will_do(self, config: Config, changed: Config) -> bool:
        pins = {name: changed[name] for name in changed.keys() & _PINNING}
        automatic = config | {name: self.space.baseline[name] for name in pins}
        if not configs.pins_placement(pins) or configs.pins_placement(automatic):
            return False
        narrowed = (automatic | {"fit_margin": n} for n in self.space.choices.get("fit_margin", []))
        return any(self._places_as_much(c, config) and self.is_likely_to_run(c) for c in narrowed)

    def _places_as_much(self, config: Config, other: Config) -> bool:
        ours, theirs = self.fit.placement(config), self.fit.placement(other)
        if not (ours and theirs):
            return False
        layers = self.placed.get(self.space.identity(config), ours.layers)
        return layers >= theirs.layers and ours.weights_on_cards >= theirs.weights_on_cards
