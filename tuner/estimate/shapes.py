"""A model's shape from GGUF metadata, whatever its architecture."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.core.sizing import BOTH, DENSE, EXPERTS, FULL, NOTHING, RECURRENT, WINDOW, Shape
from tuner.estimate import layers

Tensors = Mapping[str, Sequence[int]]  # the dimensions of each

# The tensors that read images and sound, in a file that holds them beside the language model.
PROJECTOR = re.compile(r"(v|a|mm|audio)\.")
# Encoders, and models that write by diffusion, which Ollama doesn't run.
_NO_ANSWERS = re.compile(r"bert|clip|embed(ding)?$|^t5|wavtokenizer|^dream|^llada|^rnd1")
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")
_LLAMA4_CHUNK = 8192
_GEMMA3N_CACHES = 20


class _Keys:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self.architecture = str(metadata.get("general.architecture"))
        self.blocks = self.number("block_count")

    def get(self, name: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{name}")

    def number(self, name: str) -> int:
        value = self.get(name) or 0
        return int(max(value) if isinstance(value, list) else value)

    def by_layer(self, name: str) -> list[int]:
        value = self.get(name) or 0
        values = value if isinstance(value, list) else [value]
        return [int(values[layer % len(values)]) for layer in range(self.blocks)]


def from_gguf(
    metadata: Mapping[str, Any], *, tied: bool = False, tensors: Tensors | None = None
) -> Shape | None:
    """None for what writes no answers, or lacks the figures. Also takes Ollama's `model_info`."""
    try:
        keys = _Keys(metadata)
        if _NO_ANSWERS.search(keys.architecture):
            return None
        if not (0 < keys.blocks <= layers.MOST_LAYERS and keys.number("embedding_length") > 0):
            return None
        shape = _shape(keys, tied)
        return _counted(shape, tensors) if tensors else shape
    except (ValueError, TypeError, OverflowError):
        return None


def _shape(keys: _Keys, tied: bool) -> Shape:
    number, architecture = keys.number, keys.architecture
    heads, embedding = number("attention.head_count"), number("embedding_length")
    head = embedding // heads if heads else 0
    key = number("attention.key_length_mla") or number("attention.key_length") or head
    value = number("attention.value_length_mla") or number("attention.value_length") or head
    experts = number("expert_count")
    expert = number("expert_feed_forward_length") or number("feed_forward_length")
    state, recurrent_parameters = _recurrence(keys)
    window = number("attention.sliding_window")
    if architecture == "llama4" and keys.get("attention.sliding_window") != 0:
        window = _LLAMA4_CHUNK
    drafts = min(number("nextn_predict_layers"), keys.blocks - 1)
    mixers = _mixers(keys, bool(state), bool(window))[: keys.blocks - drafts]
    shared_caches = keys.blocks - _GEMMA3N_CACHES if architecture == "gemma3n" else 0
    window_head = number("attention.key_length_swa")
    return Shape(
        architecture,
        layers=keys.blocks,
        embedding=embedding,
        heads=heads,
        kv_heads=number("attention.head_count_kv") or heads,
        key_length=key,
        value_length=value,
        feed_forward=number("feed_forward_length"),
        vocabulary=number("vocab_size") or len(keys.metadata.get("tokenizer.ggml.tokens") or ()),
        trained_context=number("context_length"),
        tied=tied,
        window=window if WINDOW in mixers else 0,
        window_head_length=window_head if window_head != key else 0,
        shared_cache_layers=max(shared_caches, 0) or number("attention.shared_kv_layers"),
        experts=experts,
        experts_used=number("expert_used_count"),
        expert_feed_forward=expert if experts else 0,
        shared_feed_forward=number("expert_shared_feed_forward_length")
        or number("expert_shared_count") * expert,
        dense_layers=number("leading_dense_block_count"),
        latent_rank=number("attention.kv_lora_rank"),
        query_rank=number("attention.q_lora_rank"),
        rope_length=number("rope.dimension_count") if number("attention.kv_lora_rank") else 0,
        caches_latent=bool(number("attention.key_length_mla")),
        index_length=number("attention.indexer.key_length"),
        mixers=layers.repeating_letters(mixers, FULL),
        layer_heads=layers.repeating_numbers(keys.by_layer("attention.head_count")),
        layer_kv_heads=layers.repeating_numbers(keys.by_layer("attention.head_count_kv")),
        layer_feed_forward=layers.repeating_numbers(keys.by_layer("feed_forward_length")),
        state=state,
        recurrent_parameters=recurrent_parameters,
        layer_embedding=number("embedding_length_per_layer_input"),
        draft_layers=drafts,
    )


def _recurrence(keys: _Keys) -> tuple[int, int]:
    number, width = keys.number, keys.number("embedding_length")
    if head := number("wkv.head_size"):
        return layers.rwkv(width, head, number("token_shift_count") or 2)
    if kernel := number("shortconv.l_cache"):
        return layers.short_convolution(width, kernel)
    kernel = number("ssm.conv_kernel")
    if head := number("kda.head_dim"):
        heads = number("attention.head_count")
        return layers.state_space(width, heads * head, head, heads, kernel or 4)
    sizes = number("ssm.inner_size"), number("ssm.state_size"), number("ssm.group_count")
    return layers.state_space(width, *sizes, kernel)


def _mixers(keys: _Keys, has_state: bool, has_window: bool) -> list[str]:
    name, listed = keys.architecture, keys.get("attention.sliding_window_pattern")
    if isinstance(listed, list) and listed:
        pattern = "".join(WINDOW if slides else FULL for slides in listed)
    else:
        pattern = layers.window_pattern(name, int(listed or 0))
    heads, widths = keys.by_layer("attention.head_count"), keys.by_layer("feed_forward_length")
    stated = keys.get("attention.head_count_kv") is not None
    kv_heads = keys.by_layer("attention.head_count_kv") if stated else heads
    marked = keys.by_layer("attention.recurrent_layers")
    interval = keys.number("full_attention_interval") or 4

    def mixer(layer: int) -> str:
        if name == "falcon-h1":
            return BOTH
        if has_state and (marked[layer] or keys.number("wkv.head_size")):
            return RECURRENT
        if name.startswith("nemotron_h") and widths[layer]:  # each of its layers has one job
            return NOTHING
        if not kv_heads[layer]:
            return RECURRENT if has_state else NOTHING
        if name in _DELTA_NETS and not any(marked) and all(kv_heads) and (layer + 1) % interval:
            return RECURRENT
        return pattern[layer % len(pattern)] if has_window else FULL

    return [mixer(layer) for layer in range(keys.blocks)]


def _counted(shape: Shape, tensors: Tensors) -> Shape:
    """Tensors tell the parameters exactly, where the metadata leaves much to the architecture."""
    counts = {name: math.prod(dimensions) for name, dimensions in tensors.items()}
    words = tensors.get("token_embd.weight") or (0,)
    shape = replace(
        shape,
        vocabulary=shape.vocabulary or words[-1],
        tied="output.weight" not in tensors,
        projector=sum(count for name, count in counts.items() if PROJECTOR.match(name)),
    )
    if not shape.draft_layers and any(name.startswith("mtp.") for name in tensors):
        # Ollama turns these into further layers when it loads the file.
        numbers = {match[1] for name in tensors if (match := re.match(r"mtp\.layers\.(\d+)", name))}
        drafts = len(numbers) or 1
        shape = replace(shape, layers=shape.layers + drafts, draft_layers=drafts)
    whole, routed = by_layer(shape, counts)
    if not any(whole):
        return shape
    feeds = [EXPERTS if count else DENSE for count in routed[: shape.layers - shape.draft_layers]]
    usual = feeds == [shape.feed(layer) for layer in range(len(feeds))]
    return replace(
        shape,
        feeds="" if usual else layers.repeating_letters(feeds, ""),
        dense_counts=tuple(count - experts for count, experts in zip(whole, routed, strict=True)),
        routed_counts=tuple(routed),
    )


def by_layer(shape: Shape, amounts: Mapping[str, int]) -> tuple[list[int], list[int]]:
    """Sums over each layer's tensors: of all, and of the routed experts'."""
    whole, routed = [0] * shape.layers, [0] * shape.layers
    for name, amount in amounts.items():
        if (match := re.match(r"blk\.(\d{1,9})\.", name)) and int(match[1]) < shape.layers:
            whole[int(match[1])] += amount
            routed[int(match[1])] += amount * ("_exps" in name)
    return whole, routed
