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


def claiming_vision(source, target):
    """Ollama takes it for a vision model, though it has no tower."""
    return _rewritten(source, target, "llama", {"vision.block_count": 1}, lambda n, d: {n: d})


def _rewritten(source, target, architecture, numbers, tensors):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and field.data:
            key = key.replace("llama.", f"{architecture}.")
            writer.add_key_value(key, field.contents(), *field.types)
    for key, number in numbers.items():
        writer.add_uint32(f"{architecture}.{key}", number)
    for tensor in reader.tensors:
        for name, data in tensors(tensor.name, tensor.data).items():
            kind = tensor.tensor_type if data.dtype == np.uint8 else None
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
