"""The shapes of well-known models, under their names in Ollama's library."""

import re
from dataclasses import replace

from tuner.core.quantization import without_type
from tuner.core.sizing import Shape

_128K = 131072


def _gemma3(layers: int, embedding: int, heads: int, head: int, feed_forward: int) -> Shape:
    sizes = (layers, embedding, heads, heads // 2, head, head, feed_forward, 262144, _128K)
    return Shape("gemma3", *sizes, tied=True, window=1024, full_every=6)


def _gpt_oss(layers: int, experts: int) -> Shape:
    dense = Shape("gptoss", layers, 2880, 64, 8, 64, 64, 2880, 201088, _128K)
    return replace(
        dense, window=128, full_every=2, experts=experts, experts_used=4, expert_feed_forward=2880
    )


# Layers, embedding, heads, KV heads, key, value, feed-forward, vocabulary, context.
MODELS = {
    "llama2:7b": Shape("llama", 32, 4096, 32, 32, 128, 128, 11008, 32000, 4096),
    "llama3:8b": Shape("llama", 32, 4096, 32, 8, 128, 128, 14336, 128256, 8192),
    "llama3:70b": Shape("llama", 80, 8192, 64, 8, 128, 128, 28672, 128256, 8192),
    "llama3.1:8b": Shape("llama", 32, 4096, 32, 8, 128, 128, 14336, 128256, _128K),
    "llama3.1:70b": Shape("llama", 80, 8192, 64, 8, 128, 128, 28672, 128256, _128K),
    "llama3.1:405b": Shape("llama", 126, 16384, 128, 8, 128, 128, 53248, 128256, _128K),
    "llama3.2:3b": Shape("llama", 28, 3072, 24, 8, 128, 128, 8192, 128256, _128K, tied=True),
    "llama3.2:1b": Shape("llama", 16, 2048, 32, 8, 64, 64, 8192, 128256, _128K, tied=True),
    "mistral:7b": Shape("llama", 32, 4096, 32, 8, 128, 128, 14336, 32768, 32768),
    "phi4:14b": Shape("phi3", 40, 5120, 40, 10, 128, 128, 17920, 100352, 16384),
    "qwen2.5:7b": Shape("qwen2", 28, 3584, 28, 4, 128, 128, 18944, 152064, 32768),
    "qwen2.5:14b": Shape("qwen2", 48, 5120, 40, 8, 128, 128, 13824, 152064, 32768),
    "qwen2.5:32b": Shape("qwen2", 64, 5120, 40, 8, 128, 128, 27648, 152064, 32768),
    "qwen2.5:72b": Shape("qwen2", 80, 8192, 64, 8, 128, 128, 29568, 152064, 32768),
    "qwen3:8b": Shape("qwen3", 36, 4096, 32, 8, 128, 128, 12288, 151936, 40960),
    "qwen3:14b": Shape("qwen3", 40, 5120, 40, 8, 128, 128, 17408, 151936, 40960),
    "qwen3:32b": Shape("qwen3", 64, 5120, 64, 8, 128, 128, 25600, 151936, 40960),
    "qwen3:30b": replace(
        Shape("qwen3moe", 48, 2048, 32, 4, 128, 128, 6144, 151936, 262144),
        experts=128,
        experts_used=8,
        expert_feed_forward=768,
    ),
    "gemma3:4b": _gemma3(34, 2560, 8, 256, 10240),
    "gemma3:12b": _gemma3(48, 3840, 16, 256, 15360),
    "gemma3:27b": _gemma3(62, 5376, 32, 128, 21504),
    "gpt-oss:20b": _gpt_oss(24, 32),
    "gpt-oss:120b": _gpt_oss(36, 128),
    "deepseek-r1:671b": replace(
        Shape("deepseek2", 61, 7168, 128, 128, 192, 128, 18432, 129280, 163840),
        experts=256,
        experts_used=8,
        expert_feed_forward=2048,
        shared_feed_forward=2048,
        dense_layers=3,
        latent_rank=512,
        query_rank=1536,
        rope_length=64,
        caches_latent=True,
    ),
}
MODELS["llama3.3:70b"] = MODELS["deepseek-r1:70b"] = MODELS["llama3.1:70b"]
for _size in ("7b", "14b", "32b"):
    MODELS[f"qwen2.5-coder:{_size}"] = MODELS[f"qwen2.5:{_size}"]
for _size in ("14b", "32b"):
    MODELS[f"deepseek-r1:{_size}"] = replace(MODELS[f"qwen2.5:{_size}"], trained_context=_128K)


def find_model(name: str) -> str | None:
    """The table's name for `llama3.1:70b-instruct-q8_0`, `Llama 3.1 70B` and the like."""

    def plain(text: str) -> str:
        text = re.sub(r"\b(instruct|it|chat|text|a3b|meta)\b", "", without_type(text).lower())
        return re.sub(r"[^a-z0-9.]", "", text)

    return next((known for known in MODELS if plain(known) == plain(name)), None)
