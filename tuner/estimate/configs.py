"""A model's shape from a Hugging Face config.json, by its keys and not by a list of models."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tuner.core.sizing import BOTH, DENSE, EXPERTS, FULL, NOTHING, RECURRENT, WINDOW, Shape
from tuner.estimate import layers

# Other spellings of a key. The first that a config has counts, and the key itself comes last.
_SPELLINGS = {
    "num_hidden_layers": "n_layer n_layers num_layers",
    "hidden_size": "n_embd d_model",
    "num_attention_heads": "n_head n_heads",
    "num_key_value_heads": "num_kv_heads multi_query_group_num num_attention_groups",
    "head_dim": "attention_head_dim kv_channels",
    "intermediate_size": "intermediate_size_mlp ffn_hidden_size n_inner ffn_dim block_ff_dim",
    "vocab_size": "padded_vocab_size",
    "max_position_embeddings": "n_positions seq_length max_seq_len",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts moe_num_primary_experts",
    "num_experts_per_tok": "experts_per_token top_k_experts moe_k moe_topk moe_top_k "
    "num_experts_per_token moe_num_active_primary_experts",
    "moe_intermediate_size": "expert_intermediate_size moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size "
    "shared_intermediate_size share_expert_dim",
    "n_shared_experts": "num_shared_experts num_shared_expert moe_num_shared_experts",
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
    "num_nextn_predict_layers": "mtp_num_hidden_layers",
    "moe_latent_size": "routed_expert_hidden_size",
    "state_size": "ssm_state_size mamba_d_state",
    "conv_kernel": "mamba_d_conv linear_conv_kernel_dim",
    "n_groups": "mamba_n_groups",
    "expand": "mamba_expand",
    "depth": "num_hidden_layers num_layers",
}
# GGUF's name for a model type, where it isn't the type without its underscores.
_ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral", "ministral3"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"), "deepseek2"),
    "cohere": "command-r",
    "exaone_moe": "exaone-moe",
    "falcon_h1": "falcon-h1",
    "gemma4_unified": "gemma4",
    "nemotron-nas": "deci",
    "nemotron_h": "nemotron_h",
}
# What a config leaves out, by the start of its architecture.
_GEMMA3 = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_TIED = ("gemma", "command-r", "cohere", "gpt2", "gptbigcode", "starcoder2", "lfm2", "mamba")
_UNGATED = (
    *("gpt2", "gptj", "gptneo", "gptbigcode", "starcoder2", "bloom", "mpt", "opt", "rwkv"),
    *("nemotron", "apertus", "arcee"),
)
_GATED_ATTENTION = ("qwen3next", "qwen35", "afmoe", "museglimmer")
_NO_ANSWERS = ("bert", "t5", "whisper", "clip", "vit", "bart")
_LAYER_TYPES = {
    **dict.fromkeys(("sliding_attention", "chunked_attention"), WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), RECURRENT),
    **dict.fromkeys(("mlp", "moe", "E", "-"), NOTHING),
    "hybrid": BOTH,
}


class _Config:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def listed(self, *names: str) -> list[Any]:
        found: Any = next(filter(None, map(self.values.get, names)), [])
        if not isinstance(found, list | str) or len(found) > layers.MOST_LAYERS:
            raise ValueError(f"{names[0]} is no sensible list")
        return list(found)

    def number(self, name: str, *, required: bool = False) -> int:
        spellings = [*_SPELLINGS.get(name, "").split(), name]
        value = next(filter(None, map(self.values.get, spellings)), 0)
        numbers = [_whole(name, one) for one in (value if isinstance(value, list) else [value])]
        if required and not max(numbers):
            raise ValueError(f"{name} is missing")
        return max(numbers)

    def part(self, *names: str) -> "_Config":
        parts = (part for part in map(self.values.get, names) if isinstance(part, dict))
        return _Config(next(parts, {}))


def from_config(whole: Mapping[str, Any]) -> Shape | None:
    """None for a model that writes no answers. Raises ValueError, naming a key that is wrong."""
    outer = _Config(whole)
    values = {**whole, **outer.part("text_config", "llm_config", "language_config").values}
    kind = str(values.get("model_type")).strip().lower().removesuffix("_text")
    architecture = _ARCHITECTURES.get(kind, kind.replace("_", ""))
    if any(word in architecture for word in _NO_ANSWERS):
        return None
    if architecture == "gemma3":
        values = _GEMMA3 | {"max_position_embeddings": 131072} | values
    if architecture.startswith("gemma"):
        values = {"head_dim": 256} | values
    config = _Config(values)
    shape = _with_experts(_with_mixers(_plain(config, architecture), config), config)
    shape = _with_blocks(shape, config.listed("block_configs"))
    drafts = min(config.number("num_nextn_predict_layers"), shape.layers)
    towers = outer.part("vision_config"), outer.part("audio_config")
    return replace(
        shape,
        layers=shape.layers + drafts,
        draft_layers=drafts,
        projector=sum(_tower(tower, shape.embedding) for tower in towers),
    )


def _plain(config: _Config, architecture: str) -> Shape:
    number, values = config.number, config.values
    count = len(config.listed("layers_block_type")) or number("num_hidden_layers", required=True)
    if count > layers.MOST_LAYERS:
        raise ValueError(f"num_hidden_layers is above {layers.MOST_LAYERS}")
    embedding = number("hidden_size", required=True)
    attends = not any(word in architecture for word in ("mamba", "rwkv"))
    heads = number("num_attention_heads", required=True) if attends else 0
    head = number("head_dim") or embedding // heads if heads else 0
    latent, rope = number("kv_lora_rank"), number("qk_rope_head_dim")
    full_head = number("global_head_dim") or head
    one_kv_head = values.get("multi_query") and not values.get("new_decoder_architecture")
    ungated = architecture.startswith(_UNGATED) or architecture in ("falcon", "phi", "phi-msft")
    width = number("intermediate_size") or 4 * embedding * ungated
    if values.get("block_auto_adjust_ff_dim"):
        step = number("block_multiple_of") or 256
        width = math.ceil(width * 2 // 3 / step) * step
    if attends and not (width or number("moe_intermediate_size") or "block_configs" in values):
        raise ValueError("intermediate_size is missing")
    shared_caches = min(number("num_kv_shared_layers"), count)
    doubled = shared_caches * bool(values.get("use_double_wide_mlp"))
    widths = [width] * (count - doubled) + [2 * width] * doubled
    tied = values.get("tie_word_embeddings", architecture.startswith(_TIED))
    return Shape(
        architecture,
        layers=count,
        embedding=embedding,
        heads=heads,
        kv_heads=1 if one_kv_head else number("num_key_value_heads") or heads,
        key_length=number("qk_nope_head_dim") + rope if latent else full_head,
        value_length=number("v_head_dim") or full_head,
        feed_forward=max(widths),
        vocabulary=number("vocab_size", required=True),
        trained_context=number("max_position_embeddings"),
        tied=tied is True,
        window_head_length=head if head != full_head else 0,
        shared_cache_layers=shared_caches,
        latent_rank=latent,
        query_rank=number("q_lora_rank"),
        rope_length=rope if latent else 0,
        caches_latent=bool(latent),
        index_length=number("index_head_dim"),
        layer_heads=layers.repeating_numbers(
            [_whole("heads", n) for n in config.listed("num_attention_heads_per_layer")]
        ),
        layer_feed_forward=layers.repeating_numbers(widths),
        gated_attention=architecture.startswith(_GATED_ATTENTION),
        feed_forward_matrices=2 if ungated else 3,
        layer_embedding=number("hidden_size_per_layer_input"),
    )


def _with_mixers(shape: Shape, config: _Config) -> Shape:
    number = config.number
    state, parameters = _recurrence(shape, config)
    window = number("sliding_window") or number("attention_chunk_size")
    named = config.listed("layer_types", "layers_block_type", "hybrid_override_pattern")
    pattern = [_LAYER_TYPES.get(str(name), FULL) for name in named]
    pattern = pattern or _implied_mixers(shape, config, bool(state))
    mixers = [pattern[layer % len(pattern)] for layer in range(shape.layers)]
    mixers = [FULL if mixer == WINDOW and not window else mixer for mixer in mixers]
    full = number("num_global_key_value_heads") or shape.kv_heads
    windowed = number("swa_num_key_value_heads") or shape.kv_heads
    kv_heads = [windowed if mixer == WINDOW else full for mixer in mixers]
    recurs = RECURRENT in mixers or BOTH in mixers
    if recurs and not state:
        raise ValueError("it has recurrent layers, but no state_size")
    return replace(
        shape,
        mixers=layers.repeating_letters(mixers, FULL),
        window=window if WINDOW in mixers else 0,
        layer_kv_heads=layers.repeating_numbers(kv_heads),
        state=state * recurs,
        recurrent_parameters=parameters * recurs,
    )


def _implied_mixers(shape: Shape, config: _Config, has_state: bool) -> list[str]:
    """For a config that doesn't list the type of each layer."""
    number, every = config.number, range(shape.layers)
    if not has_state:
        if slides := config.listed("hybrid_layer_pattern"):
            return [WINDOW if flag else FULL for flag in slides]
        return list(layers.window_pattern(shape.architecture, number("sliding_window_pattern")))
    if not shape.heads:
        return [RECURRENT]
    if shape.architecture == "falcon-h1":
        return [BOTH]
    full = config.listed("full_attn_idxs", "attn_layer_indices")
    from_one = config.part("linear_attn_config").listed("full_attn_layers")
    period = number("attn_layer_period") or number("full_attention_interval") or 4
    first = number("attn_layer_offset") if number("attn_layer_period") else period - 1
    full = full or [n for n in every if n + 1 in from_one] or list(every[first::period])
    return [FULL if layer in full else RECURRENT for layer in every]


def _recurrence(shape: Shape, config: _Config) -> tuple[int, int]:
    number, width = config.number, shape.embedding
    kernel, linear = number("conv_kernel") or 4, config.part("linear_attn_config")
    if "rwkv" in shape.architecture:
        return layers.rwkv(width, number("head_size") or number("head_dim") or 64)
    if number("conv_L_cache"):
        return layers.short_convolution(width, number("conv_L_cache"))
    if key := number("linear_key_head_dim"):
        inner = number("linear_num_value_heads") * number("linear_value_head_dim")
        return layers.state_space(width, inner, key, number("linear_num_key_heads"), kernel)
    if head := linear.number("head_dim"):
        heads = linear.number("num_heads")
        return layers.state_space(width, heads * head, head, heads, kernel)
    if not (state := number("state_size")):
        return 0, 0
    inner = number("mamba_d_ssm") or number("mamba_num_heads") * number("mamba_head_dim")
    inner = inner or width * (number("expand") or 2)
    return layers.state_space(width, inner, state, number("n_groups"), kernel)


def _with_experts(shape: Shape, config: _Config) -> Shape:
    number, experts = config.number, config.number("num_experts")
    if not shape.heads and "rwkv" not in shape.architecture:
        return replace(shape, feeds=NOTHING, feed_forward=0)
    if shape.architecture == "nemotron_h":
        named = config.listed("layers_block_type", "hybrid_override_pattern")
        jobs = {"E": EXPERTS, "moe": EXPERTS, "-": DENSE, "mlp": DENSE}
        feeds = [jobs.get(str(name), NOTHING) for name in named]
        shape = replace(shape, feeds=layers.repeating_letters(feeds, ""))
    if experts < 2:
        return shape
    expert = number("moe_intermediate_size") or _whole(
        "intermediate_size", config.values.get("intermediate_size")
    )
    beside_dense = config.values.get("enable_moe_block") or shape.architecture == "llama4"
    shared = number("shared_expert_intermediate_size") or number("n_shared_experts") * expert
    if beside_dense:
        shared = expert if shape.architecture == "llama4" else shape.feed_forward
    step = number("interleave_moe_layer_step") or number("expert_layer_period")
    feeds = [DENSE] * (min(step, shape.layers) - 1) + [EXPERTS]
    if flags := config.listed("mlp_layer_types"):
        feeds = [DENSE if flag == "dense" else EXPERTS for flag in flags]
    return replace(
        shape,
        experts=experts,
        experts_used=min(number("num_experts_per_tok", required=True), experts),
        expert_feed_forward=expert,
        shared_feed_forward=shared,
        dense_layers=number("first_k_dense_replace"),
        expert_width=number("moe_latent_size"),
        feeds=shape.feeds or layers.repeating_letters(feeds, EXPERTS),
    )


def _with_blocks(shape: Shape, blocks: list[Any]) -> Shape:
    """Models that were pruned layer by layer describe each one."""
    mixers, kv_heads, widths = [], [], []
    for block in (_Config(block) for block in blocks if isinstance(block, dict)):
        group = block.part("attention").number("n_heads_in_group")
        mixers.append(FULL if group else NOTHING)
        kv_heads.append(shape.heads // group if group else 0)
        multiple = block.part("ffn").values.get("ffn_mult") or 0
        if type(multiple) not in (int, float) or not 0 <= multiple < 1000:
            raise ValueError("ffn_mult is no sensible number")
        widths.append(math.ceil(int(2 * multiple * shape.embedding / 3) / 256) * 256)
    if not any(widths):
        return shape
    return replace(
        shape,
        kv_heads=max(kv_heads),
        feed_forward=max(widths),
        mixers=layers.repeating_letters(mixers, FULL),
        layer_kv_heads=layers.repeating_numbers(kv_heads),
        layer_feed_forward=tuple(widths),
    )


def _tower(config: _Config, output: int) -> int:
    """The parameters of a plain transformer that reads images or sound, and of its last step."""
    width = config.number("hidden_size")
    inner = config.number("intermediate_size") or 4 * width
    merged = width * max(config.number("spatial_merge_size"), 1) ** 2
    return config.number("depth") * width * (4 * width + 2 * inner) + merged * (merged + output)


def _whole(name: str, value: Any) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**31 or value != int(value):
        raise ValueError(f"{name} is no sensible whole number")
    return int(value)
