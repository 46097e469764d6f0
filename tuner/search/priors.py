"""What the model and the hardware suggest before anything is timed.

Only reasons go in here, never a result: where there is no reason to expect a direction, as for
flash attention or the batch on a CPU, the expected effect is nil and only its spread is given.
"""

import math
from dataclasses import dataclass

from tuner.core.config import Config
from tuner.core.quantization import bits
from tuner.study.records import Record

# How far a knob may move the logarithm of the prompt's time, and of the answer's.
_SPREADS = {
    "num_ctx": (0.03, 0.03),
    "num_batch": (0.12, 0.01),  # an answer comes one token at a time
    "num_gpu": (0.2, 0.3),
    "num_thread": (0.12, 0.15),
    "quantization": (0.15, 0.1),
    "flash_attention": (0.15, 0.08),
    "kv_cache_type": (0.08, 0.04),
}
_UNKNOWN = (0.12, 0.12)
_CPU_LAYER_COST = 8  # a layer on the CPU, in layers on a GPU: about the ratio of their bandwidths


class Priors:
    """Knows nothing."""

    def spread(self, name: str) -> tuple[float, float]:
        return _UNKNOWN

    def log_times(self, config: Config) -> tuple[float, float]:
        """For the prompt and the answer, each up to a constant."""
        return 0.0, 0.0

    def chance_to_keep_answers(self, lossy: Config) -> float:
        return 1.0


@dataclass(frozen=True)
class InformedPriors(Priors):
    record: Record

    def spread(self, name: str) -> tuple[float, float]:
        if name == "num_thread" and self._on_gpu(self.record.space.defaults) == 1:
            return 0.02, 0.02
        return _SPREADS.get(name, _UNKNOWN)

    def log_times(self, config: Config) -> tuple[float, float]:
        machine, on_gpu = self.record.machine, self._on_gpu(config)
        prompt = answer = math.log(on_gpu + (1 - on_gpu) * _CPU_LAYER_COST)
        # Each token of the answer reads all weights, but not all of its time goes on that.
        weights = bits(str(config["quantization"])) or bits(str(self.record.own["quantization"]))
        answer += 0.5 * math.log(weights or 16)
        if bits(str(config.get("kv_cache_type") or "f16")) < 16:
            prompt, answer = prompt + 0.03, answer + 0.02  # it saves memory, and takes converting
        if (threads := int(config.get("num_thread") or machine.cores)) and on_gpu < 1:
            fewer = math.log(machine.cores / min(threads, machine.cores))
            # Threads spin while they wait for each other, so one without a processor stalls all.
            stalled = 1.5 * (threads > machine.threads)
            prompt, answer = prompt + 0.9 * fewer + stalled, answer + 0.6 * fewer + stalled
        if on_gpu and (batch := int(config.get("num_batch") or 512)):
            prompt += math.log(1 + 128 / batch)  # a small batch leaves a GPU waiting for memory
        return prompt, answer

    def chance_to_keep_answers(self, lossy: Config) -> float:
        return math.prod(0.25 if 0 < bits(str(value)) < 6 else 0.9 for value in lossy.values())

    def _on_gpu(self, config: Config) -> float:
        placed = self.record.space.defaults.get("num_gpu") or 0
        asked = int(config.get("num_gpu", placed) or 0)
        return min((asked if asked >= 0 else int(placed)) / self.record.layers, 1)
