"""Other kinds of model, made from a Llama's GGUF file. They load as the real kinds do."""

import gguf
import numpy as np

EXPERTS = 4


def with_experts(source, target):
    """Each expert is a copy of the layer, so the answers stay the same."""

    def tensors(name, data):
        if name.endswith("ffn_norm.weight"):
            router = np.zeros((EXPERTS, len(data)), np.float32)
            return {name: data, name.replace("ffn_norm", "ffn_gate_inp"): router}
        if ".ffn_" in name:
            return {name.replace(".weight", "_exps.weight"): np.stack([data] * EXPERTS)}
        return {name: data}

    return _rewritten(
        source, target, "llama", {"expert_count": EXPERTS, "expert_used_count": 2}, tensors
    )


def with_sliding_window(source, target):
    """A Gemma 3, which talks nonsense."""

    def tensors(name, data):
        if not name.endswith("ffn_norm.weight"):
            return {name: data}
        sizes = {"attn_q_norm": 64, "attn_k_norm": 64}
        sizes |= {"post_attention_norm": len(data), "post_ffw_norm": len(data)}
        norms = {name.replace("ffn_norm", kind): size for kind, size in sizes.items()}
        return {name: data} | {norm: np.ones(size, np.float32) for norm, size in norms.items()}

    return _rewritten(source, target, "gemma3", {"attention.sliding_window": 512}, tensors)


def with_convolutions(source, target):
    """An LFM2, a hybrid in which only every third layer attends. It talks nonsense."""
    reader, random = gguf.GGUFReader(source), np.random.default_rng(0)
    layers = reader.fields["llama.block_count"].contents()
    heads = reader.fields["llama.attention.head_count_kv"].contents()

    def tensors(name, data):
        if not name.startswith("blk."):
            return {name.replace("output_norm", "token_embd_norm"): data}
        _, layer, part, _ = name.split(".")
        if part == "attn_norm" and int(layer) % 3 == 2:
            norms = (name.replace("attn", f"attn_{kind}") for kind in "qk")
            return {name: data} | {norm: np.ones(64, np.float32) for norm in norms}
        if part == "attn_norm":
            width = len(data)
            shapes = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
            return {name: data} | {
                f"blk.{layer}.shortconv.{kind}.weight": random.normal(0, 0.02, shape).astype("f")
                for kind, shape in shapes.items()
            }
        return {} if part.startswith("attn") and int(layer) % 3 != 2 else {name: data}

    kv_heads = [heads * (layer % 3 == 2) for layer in range(layers)]
    numbers = {"shortconv.l_cache": 3, "attention.head_count_kv": kv_heads}
    return _rewritten(source, target, "lfm2", numbers, tensors)


def claiming_vision(source, target):
    """Ollama takes it for a vision model, though it has no tower."""
    return _rewritten(source, target, "llama", {"vision.block_count": 1}, lambda n, d: {n: d})


def with_shuffled_embeddings(source, target):
    """It writes nonsense, and still passes for the same model by its shapes and its norms."""

    def tensors(name, data):
        is_embedding = name == "token_embd.weight"
        return {name: np.random.default_rng(0).permutation(data) if is_embedding else data}

    return _rewritten(source, target, "llama", {}, tensors)


def with_zeroed_layer(source, target, layer=12):
    """It is as a file would be in which a stretch was never written, and it still writes words."""

    def tensors(name, data):
        is_lost = name.startswith(f"blk.{layer}.") and "norm" not in name
        return {name: np.zeros_like(data) if is_lost else data}

    return _rewritten(source, target, "llama", {}, tensors)


def _rewritten(source, target, architecture, numbers, tensors):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and field.data:
            key = key.replace("llama.", f"{architecture}.")
            if key.removeprefix(f"{architecture}.") not in numbers:
                writer.add_key_value(key, field.contents(), *field.types)
    for key, number in numbers.items():
        add = writer.add_array if isinstance(number, list) else writer.add_uint32
        add(f"{architecture}.{key}", number)
    for tensor in reader.tensors:
        for name, data in tensors(tensor.name, tensor.data).items():
            kind = tensor.tensor_type if data.dtype == np.uint8 else None
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
