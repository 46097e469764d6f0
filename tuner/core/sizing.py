"""The figures from which memory and speed are estimated."""

from dataclasses import dataclass

MIB, GIB = 2**20, 2**30
# The programs that run a GGUF: the first two up to Ollama 0.24, the third from 0.30.
LLAMA_RUNNER, OLLAMA_ENGINE, LLAMA_SERVER = "llama runner", "Ollama engine", "llama-server"
MLX = "MLX"  # runs safetensors, and takes no load option
# What a runner takes on a GPU beyond the buffers that it logs, where NVML can't tell.
DRIVER_BYTES = 300 * MIB
# What a pinned placement must leave free, as Ollama no longer adapts it to other programs.
SPARE_BYTES = 200 * MIB


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    embedding: int
    heads: int
    kv_heads: int
    key_length: int
    value_length: int
    feed_forward: int
    vocabulary: int
    trained_context: int
    tied: bool = False  # the output layer is the embedding table
    # Sliding windows.
    window: int = 0
    full_every: int = 0  # every nth layer sees the whole context
    window_head_length: int = 0  # where it differs from the other layers'
    shared_cache_layers: int = 0  # the last layers, which read an earlier one's cache
    # Mixture of experts.
    experts: int = 0
    experts_used: int = 0
    expert_feed_forward: int = 0
    shared_feed_forward: int = 0
    dense_layers: int = 0  # the first layers, which have no experts
    # Latent attention.
    latent_rank: int = 0
    query_rank: int = 0
    rope_length: int = 0
    caches_latent: bool = False  # files converted before April 2025 cache whole heads

    def slides(self, layer: int) -> bool:
        return bool(self.window and self.full_every and (layer + 1) % self.full_every)


@dataclass(frozen=True)
class Weights:
    """Bytes. The embedding table stays in main memory, and a tied output layer is a copy of it."""

    layers: tuple[int, ...]  # experts included
    experts: tuple[int, ...]
    output: int
    embedding: int
    total: int
    exact: bool = False  # read from a file, not derived from a shape


@dataclass(frozen=True)
class Card:
    name: str
    memory_bytes: int  # that a model can have
    bandwidth: float | None = None  # GB/s, nominal
    tflops: float | None = None  # dense FP16
    hbm: bool = False
    id: str = ""


@dataclass(frozen=True)
class Sizing:
    """A study's model and GPUs, as the baseline's load showed them."""

    shape: Shape
    weights: dict[str, Weights]  # by quantization
    cards: tuple[Card, ...]
    engine: str
    prompt_tokens: int
    answer_tokens: int
