"""The KV cache and the compute buffer."""

import math
from dataclasses import dataclass

from tuner.core.sizing import LLAMA_SERVER, OLLAMA_ENGINE, Shape

CACHE_BYTES = {"f16": 2.0, "q8_0": 34 / 32, "q4_0": 18 / 32}  # for each number, scales included
_CELL_PADDING = 256
_GPT_OSS_KEPT = 4096  # Ollama's engine keeps more than this model's window, to reuse prefixes
_PIPELINE_COPIES = 4


@dataclass(frozen=True)
class Settings:
    context: int  # of one slot
    batch: int = 512
    slots: int = 1
    cache_type: str = "f16"
    flash_attention: bool = True
    engine: str = LLAMA_SERVER


def cell_bytes(shape: Shape, layer: int, cache_type: str) -> float:
    """What one token takes in the cache that a layer reads."""
    if shape.caches_latent:
        numbers = shape.latent_rank + shape.rope_length
    elif shape.slides(layer) and shape.window_head_length:
        numbers = shape.kv_heads * 2 * shape.window_head_length
    else:
        numbers = shape.kv_heads * (shape.key_length + shape.value_length)
    return numbers * CACHE_BYTES.get(cache_type, 2)


def cache_by_layer(shape: Shape, settings: Settings) -> list[float]:
    context, slots, batch = settings.context, settings.slots, min(settings.batch, settings.context)
    if settings.engine == OLLAMA_ENGINE:
        kept = _GPT_OSS_KEPT if shape.architecture.startswith("gpt") else shape.window
        full = _padded(context * slots)
        sliding = _padded(kept * slots + batch) if kept < context else full
    else:
        full = _padded(context) * slots
        sliding = min(_padded(shape.window + batch) * slots, full)
    return [
        cell_bytes(shape, layer, settings.cache_type) * (sliding if shape.slides(layer) else full)
        if layer < shape.layers - shape.shared_cache_layers
        else 0
        for layer in range(shape.layers)
    ]


def compute_bytes(shape: Shape, settings: Settings, cards: int = 1, output: bool = True) -> float:
    """One device's buffer: the largest step of a batch, in 4-byte numbers."""
    cells, width = _padded(settings.context) * settings.slots, shape.embedding
    # Flash attention never holds the scores, only the mask and a half-size copy of it.
    attention = cells * (1.5 if settings.flash_attention else shape.heads + 1) + 4 * width
    widest = max(shape.feed_forward, shape.expert_feed_forward * shape.experts_used)
    # The other engines keep logits for a batch's last token alone.
    whole_batch = output and settings.engine not in (OLLAMA_ENGINE, LLAMA_SERVER)
    logits = shape.vocabulary + width if whole_batch else 0
    numbers = max(attention, 3 * widest + 2 * width, logits)
    if cards > 1 and settings.engine != OLLAMA_ENGINE:
        numbers += (_PIPELINE_COPIES - 1) * cells + _PIPELINE_COPIES * width
    return 4 * min(settings.batch, settings.context) * numbers


def scratch_bytes(shape: Shape, settings: Settings) -> float:
    """Attention unpacks one layer of a quantized cache at a time, into memory that no log shows."""
    if settings.cache_type == "f16":
        return 0
    return settings.context * cell_bytes(shape, shape.layers - 1, "f16")


def _padded(cells: int) -> int:
    return math.ceil(cells / _CELL_PADDING) * _CELL_PADDING
