"""The configurations that a study may try."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core.config import PARALLEL_SPLITS, Config, Value, at, changes, chosen_gpus, key
from tuner.core.knobs import Place
from tuner.core.sizing import Sizing

_AMONG_GPUS = {
    *("gpus", "rocm_gpus", "sched_spread", "main_gpu"),
    *("split_mode", "tensor_split", "cpu_moe_layers"),
}


@dataclass(frozen=True)
class Space:
    choices: dict[str, list[Value]]
    fixed: Config  # held in every trial but the baseline
    baseline: Config
    defaults: Config  # what the baseline turned out to run with, where that holds for others too
    sizing: Sizing | None = None  # None without a GPU, and for an unknown architecture
    placed: int | None = None  # the baseline's layers on GPUs
    slow_gpu: bool = False  # the baseline answered more slowly there than a CPU is expected to

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.choices.values())

    def parameters(self) -> dict[str, list[Value]]:
        """Every value that a knob can have in a trial, for the knobs that vary."""
        extra: dict[str, list[Value]] = {name: [value] for name, value in self.fixed.items()}
        named = self.choices | self.fixed
        flash_is_off = self.defaults.get("flash_attention") is False
        if "kv_cache_type" in named or ("split_mode" in named and flash_is_off):
            extra.setdefault("flash_attention", [True])
        if {"split_mode", "tensor_split"} & named.keys():
            extra.setdefault("sched_spread", [True])
        values = {
            name: list(dict.fromkeys([own, *self.choices.get(name, []), *extra.get(name, [])]))
            for name, own in self.baseline.items()
        }
        return {name: listed for name, listed in values.items() if len(listed) > 1}

    def choice_for(self, config: Config) -> Config | None:
        """The configuration of this space that has these values, if there is one."""
        chosen = {}
        for name, values in self.choices.items():
            wanted = self.resolved({name: config.get(name, self.baseline[name])})
            alike = [value for value in values if self.resolved({name: value}) == wanted]
            if not alike:
                return None
            chosen[name] = config[name] if config.get(name, "") in alike else alike[0]
        return self.complete(chosen)

    def configs(self) -> Iterator[Config]:
        for values in itertools.product(*self.choices.values()):
            yield self.complete(dict(zip(self.choices, values, strict=True)))

    def count_changes(self, at_most: int) -> int:
        """The distinct configurations beside the baseline."""
        found = {self.identity(self.baseline)}
        for config in filter(self.can_run, self.configs()):
            found.add(self.identity(config))
            if len(found) > at_most:
                break
        return len(found) - 1

    def complete(self, chosen: Config) -> Config:
        """A whole configuration, with the user's own value wherever a choice changes nothing."""
        config = self.baseline | chosen | self.fixed
        for name in chosen.keys() - self.fixed.keys():
            # A layer count that automatic placement reaches today still pins it tomorrow.
            if name != "num_gpu" and chosen[name] == self.defaults.get(name):
                config[name] = self.baseline[name]
        needs_flash = self._quantizes_cache(config) or self._needs_flash_to_split(config)
        if needs_flash and chosen.get("flash_attention", True) is not False:
            config["flash_attention"] = self.fixed.get("flash_attention", True)
        if self._splits(config) and chosen.get("sched_spread", True) is not False:
            config["sched_spread"] = self.fixed.get("sched_spread", True)
        return config

    def can_run(self, config: Config) -> bool:
        # Without flash attention a quantized cache is silently ignored, or fails to load.
        if self._quantizes_cache(config) and config.get("flash_attention") is not True:
            return False
        changed = changes(config, self.baseline)
        if changed.get("split_mode") == "tensor" and config.get("flash_attention") is False:
            return False
        if config.get("num_gpu") == 0 and changed.keys() & _AMONG_GPUS:
            return False
        if changed.get("runner") == "mlx" and at(Place.REQUEST, changed):
            return False  # it takes no load options
        if changed.get("runner") and "quantization" in changed:
            return False  # a runner has one model under a name
        if changed.get("tensor_split") and config.get("split_mode") == "tensor":
            return False  # the log then shows one card's share only, so it can't be confirmed
        # Left to itself Ollama may pick one GPU, and then overrules any split.
        if self._splits(config) and not config.get("sched_spread"):
            return False
        if chosen_gpus(changed) and changed.keys() & {"main_gpu", "tensor_split"}:
            return False  # both count the GPUs that the user's server sees
        alone = len(chosen_gpus(changed)) == 1 or changed.get("main_gpu") is not None
        return not (alone and (changed.get("sched_spread") or self._splits(config)))

    def identity(self, config: Config) -> str:
        """Equal for configurations that are expected to run alike."""
        return key(self.resolved(config))

    def resolved(self, config: Config) -> Config:
        """With what Ollama chose for the baseline in place of each None."""
        return {n: self.defaults.get(n) if v is None else v for n, v in config.items()}

    def _splits(self, config: Config) -> bool:
        changed = changes(config, self.baseline)
        return changed.get("split_mode") in PARALLEL_SPLITS or bool(changed.get("tensor_split"))

    def _needs_flash_to_split(self, config: Config) -> bool:
        """Ollama leaves flash attention off on some devices, unless it is told otherwise."""
        is_tensor = changes(config, self.baseline).get("split_mode") == "tensor"
        return is_tensor and self.defaults.get("flash_attention") is False

    def _quantizes_cache(self, config: Config) -> bool:
        asked = config.get("kv_cache_type")
        return asked not in (None, "f16", self.baseline.get("kv_cache_type"))
