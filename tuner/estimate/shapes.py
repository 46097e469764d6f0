"""A model's shape from GGUF metadata or a Hugging Face config. Unknown architectures have none."""

from collections.abc import Mapping
from typing import Any

from tuner.core.sizing import Shape

# By GGUF's name: every nth layer sees the whole context. Runners ignore the windows of the rest.
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma4": 6, "gptoss": 2, "gpt-oss": 2, "cohere2": 4}
_ARCHITECTURES = {
    *_FULL_EVERY,
    *("llama", "mistral3", "gemma", "phi3", "granite", "olmo2", "smollm3", "command-r"),
    *("qwen2", "qwen3", "qwen2moe", "qwen3moe", "glm4moe", "deepseek2"),
}
_BY_MODEL_TYPE = {
    **dict.fromkeys(("mistral", "mixtral", "ministral3"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), "deepseek2"),
    "cohere": "command-r",
    "gemma3_text": "gemma3",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gptoss",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
# Its per-layer embeddings can't be sized from a config, only from the file.
_ONLY_FROM_GGUF = {"gemma4"}
# What a config may leave out, where that differs from Llama.
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_CONFIG_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
    | {"max_position_embeddings": 131072},
    "command-r": {"tie_word_embeddings": True},
    "cohere2": {"tie_word_embeddings": True},
}


def from_gguf(metadata: Mapping[str, Any], *, tied: bool = False) -> Shape | None:
    """Also takes the `model_info` of Ollama's /api/show."""
    architecture = metadata.get("general.architecture")
    if architecture not in _ARCHITECTURES:
        return None

    def number(name: str) -> int:
        value = metadata.get(f"{architecture}.{name}") or 0
        if not isinstance(value, list):
            return int(value)
        if len(set(value)) > 1 and "head_count" in name:
            raise ValueError("its layers differ")
        return int(max(value))

    try:
        heads, embedding = number("attention.head_count"), number("embedding_length")
        key = number("attention.key_length_mla") or number("attention.key_length")
        value = number("attention.value_length_mla") or number("attention.value_length")
        expert = number("expert_feed_forward_length") or number("feed_forward_length")
        pattern = metadata.get(f"{architecture}.attention.sliding_window_pattern")
        return Shape(
            architecture,
            layers=number("block_count"),
            embedding=embedding,
            heads=heads,
            kv_heads=number("attention.head_count_kv") or heads,
            key_length=key or embedding // heads,
            value_length=value or embedding // heads,
            feed_forward=number("feed_forward_length"),
            vocabulary=number("vocab_size") or len(metadata.get("tokenizer.ggml.tokens") or ()),
            trained_context=number("context_length"),
            tied=tied,
            window=number("attention.sliding_window"),
            full_every=pattern.index(False) + 1
            if isinstance(pattern, list)
            else _FULL_EVERY.get(architecture, 0),
            window_head_length=number("attention.key_length_swa"),
            shared_cache_layers=number("attention.shared_kv_layers"),
            experts=number("expert_count"),
            experts_used=number("expert_used_count"),
            expert_feed_forward=expert,
            shared_feed_forward=number("expert_shared_feed_forward_length")
            or number("expert_shared_count") * expert,
            dense_layers=number("leading_dense_block_count"),
            latent_rank=number("attention.kv_lora_rank"),
            query_rank=number("attention.q_lora_rank"),
            rope_length=number("rope.dimension_count"),
            caches_latent=bool(number("attention.key_length_mla")),
        )
    except (ValueError, TypeError, ZeroDivisionError):
        return None


def from_config(config: Mapping[str, Any]) -> Shape | None:
    """Raises ValueError, naming the key, where a known architecture lacks a figure."""
    text = config.get("text_config")
    config = {**config, **text} if isinstance(text, dict) else config
    kind = str(config.get("model_type"))
    architecture = _BY_MODEL_TYPE.get(kind, kind)
    if architecture not in _ARCHITECTURES - _ONLY_FROM_GGUF:
        return None
    config = _CONFIG_DEFAULTS.get(architecture, {}) | dict(config)

    def number(*names: str, required: bool = False) -> int:
        value = next((config[name] for name in names if config.get(name)), 0)
        whole = type(value) in (int, float) and 0 <= value < 2**31 and value == int(value)
        if not whole or (required and not value) or (names[0].endswith("layers") and value > 4096):
            raise ValueError(f"{names[0]} is missing or no sensible whole number")
        return int(value)

    heads = number("num_attention_heads", required=True)
    embedding = number("hidden_size", required=True)
    head = number("head_dim") or embedding // heads
    latent, rope = number("kv_lora_rank"), number("qk_rope_head_dim")
    expert = number("moe_intermediate_size", "intermediate_size", required=True)
    return Shape(
        architecture,
        layers=number("num_hidden_layers", required=True),
        embedding=embedding,
        heads=heads,
        kv_heads=number("num_key_value_heads") or heads,
        key_length=number("qk_nope_head_dim") + rope if latent else head,
        value_length=number("v_head_dim") or head,
        feed_forward=number("intermediate_size"),
        vocabulary=number("vocab_size", required=True),
        trained_context=number("max_position_embeddings", required=True),
        tied=config.get("tie_word_embeddings") is True,
        window=number("sliding_window"),
        full_every=_FULL_EVERY.get(architecture, 0),
        experts=number("num_local_experts", "num_experts", "n_routed_experts"),
        experts_used=number("num_experts_per_tok", "experts_per_token"),
        expert_feed_forward=expert,
        shared_feed_forward=number("shared_expert_intermediate_size")
        or number("n_shared_experts") * expert,
        dense_layers=number("first_k_dense_replace"),
        latent_rank=latent,
        query_rank=number("q_lora_rank"),
        rope_length=rope,
        caches_latent=bool(latent),
    )
