"""The configurations that a study may try."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core.config import Config, Value, key


@dataclass(frozen=True)
class Space:
    choices: dict[str, list[Value]]
    fixed: Config  # held in every trial but the baseline
    baseline: Config
    defaults: Config  # what the baseline turned out to run with

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.choices.values())

    def configs(self) -> Iterator[Config]:
        for values in itertools.product(*self.choices.values()):
            yield self.complete(dict(zip(self.choices, values, strict=True)))

    def complete(self, chosen: Config) -> Config:
        """A whole configuration, with the user's own value wherever a choice changes nothing."""
        config = self.baseline | chosen | self.fixed
        for name in chosen.keys() - self.fixed.keys():
            # A layer count that automatic placement reaches today still pins it tomorrow.
            if name != "num_gpu" and chosen[name] == self.defaults.get(name):
                config[name] = self.baseline[name]
        if self._quantizes_cache(config) and chosen.get("flash_attention", True) is not False:
            config["flash_attention"] = self.fixed.get("flash_attention", True)
        return config

    def can_run(self, config: Config) -> bool:
        # Without flash attention a quantized cache is silently ignored, or fails to load.
        return not self._quantizes_cache(config) or config.get("flash_attention") is True

    def identity(self, config: Config) -> str:
        """Equal for configurations that are expected to run alike."""
        return key({n: self.defaults.get(n) if v is None else v for n, v in config.items()})

    def _quantizes_cache(self, config: Config) -> bool:
        asked = config.get("kv_cache_type")
        return asked not in (None, "f16", self.baseline.get("kv_cache_type"))
