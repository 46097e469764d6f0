"""The stand-in's models: GGUF files with a true header and no weights."""

import math
import struct
from dataclasses import dataclass, replace
from functools import cache

HEAD = 128
# ggml's number for a type, the weights in a block, and the block's bytes.
TYPES = {
    "f32": (0, 1, 4),
    "f16": (1, 1, 2),
    "q4_0": (2, 32, 18),
    "q8_0": (8, 32, 34),
    "q3_K": (11, 256, 110),
    "q4_K": (12, 256, 144),
    "q6_K": (14, 256, 210),
}
# GGUF's number for a file type, its usual tensor type, and the type of its sensitive tensors.
FILES = {
    "f16": (1, "f16", "f16"),
    "q4_0": (2, "q4_0", "q4_0"),
    "q8_0": (7, "q8_0", "q8_0"),
    "q3_K_M": (12, "q3_K", "q4_K"),
    "q4_K_M": (15, "q4_K", "q6_K"),
}


@dataclass(frozen=True)
class Model:
    family: str
    blocks: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    words: int
    context: int
    experts: int = 0
    active: int = 0
    drafts: bool = False  # it has heads that predict several tokens


_8B = Model("llama", 32, 4096, 32, 8, 14336, 128256, 131072)
MODELS = {
    "llama3.1:8b": _8B,
    "llama3.1:70b": Model("llama", 80, 8192, 64, 8, 28672, 128256, 131072),
    "llama3.1:405b": Model("llama", 126, 16384, 128, 8, 53248, 128256, 131072),
    "qwen2.5:14b": Model("qwen2", 48, 5120, 40, 8, 13824, 152064, 32768),
    "qwen2.5:32b": Model("qwen2", 64, 5120, 40, 8, 27648, 152064, 32768),
    "qwen3:30b": Model("qwen3moe", 48, 2048, 32, 4, 768, 151936, 262144, 128, 8),
    "tiny:1b": Model("llama", 8, 2048, 16, 4, 4096, 32768, 8192),
    "drafting:8b": replace(_8B, drafts=True),
    "novel:14b": Model("novel", 48, 5120, 40, 8, 13824, 152064, 32768),
}


@cache
def tensors(model, quantization):
    """Name, dimensions and type."""
    _, usual, better = FILES[quantization]
    table, many = (model.width, model.words), (model.experts,) if model.experts else ()
    suffix = "_exps" if model.experts else ""
    listed = [
        ("token_embd.weight", table, usual),
        ("output.weight", table, usual if usual in ("f16", "q8_0") else "q6_K"),
    ]
    for n in range(model.blocks):
        eighth = model.blocks // 8
        sensitive = better if n < eighth or n >= 7 * eighth or (n - eighth) % 3 == 2 else usual
        parts = [
            ("attn_norm", (model.width,), "f32"),
            ("attn_q", (model.width, model.heads * HEAD), usual),
            ("attn_k", (model.width, model.kv_heads * HEAD), usual),
            ("attn_v", (model.width, model.kv_heads * HEAD), sensitive),
            ("attn_output", (model.heads * HEAD, model.width), usual),
            (f"ffn_gate{suffix}", (model.width, model.hidden, *many), usual),
            (f"ffn_up{suffix}", (model.width, model.hidden, *many), usual),
            (f"ffn_down{suffix}", (model.hidden, model.width, *many), sensitive),
        ]
        listed += [(f"blk.{n}.{name}.weight", *rest) for name, *rest in parts]
    return listed


def tensor_bytes(dimensions, kind):
    return math.prod(dimensions) // TYPES[kind][1] * TYPES[kind][2]


def metadata(model, quantization):
    numbers = {
        "block_count": model.blocks,
        "context_length": model.context,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "vocab_size": model.words,
        "expert_count": model.experts,
        "expert_used_count": model.active,
        "nextn_predict_layers": int(model.drafts),
    }
    return {
        "general.architecture": model.family,
        "general.file_type": FILES[quantization][0],
        **{f"{model.family}.{name}": value for name, value in numbers.items() if value},
    }


def gguf_of(model, quantization):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    keys, listed = metadata(model, quantization), tensors(model, quantization)
    data = b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(keys))
    for key, value in keys.items():
        is_text = isinstance(value, str)
        data += text(key) + (
            b"\x08\0\0\0" + text(value) if is_text else struct.pack("<II", 4, value)
        )
    for name, dimensions, kind in listed:
        count = len(dimensions)
        data += text(name) + struct.pack(f"<I{count}QIQ", count, *dimensions, TYPES[kind][0], 0)
    return data + bytes(32 + 4 * model.width)  # every tensor points at this one row
