"""How many weights a model has, and the bytes that they take."""

import re
from collections.abc import Mapping

from tuner.core.quantization import bits
from tuner.core.sizing import Shape, Weights

# Bits per weight in the repeating layers, and in the embedding table. A mixture's first figure
# follows from the published size of Llama 3.1 8B.
_BITS = {
    "iq2_XXS": (2.13, 2.625),
    "q2_K": (2.943, 2.625),
    "iq3_M": (3.577, 3.4375),
    "q3_K_S": (3.4375, 3.4375),
    "q3_K_M": (3.845, 3.4375),
    "q3_K_L": (4.19, 3.4375),
    "iq4_XS": (4.317, 4.25),
    "q4_K_S": (4.537, 4.5),
    "q4_K_M": (4.8, 4.5),
    "q5_K_S": (5.5, 5.5),
    "q5_K_M": (5.654, 5.5),
    "q6_K": (6.5625, 6.5625),
    "mxfp4": (16.0, 16.0),  # only the experts are quantized
}
_OUTPUT_BITS = 6.5625  # quantizers keep the output layer at q6_K or better
_MXFP4_BITS = 4.25


def layer_parameters(shape: Shape, layer: int) -> tuple[int, int]:
    """Those that every token uses, and those of all routed experts."""
    width, keys = shape.embedding, shape.heads * shape.key_length
    attention = shape.heads * shape.value_length * width
    if shape.latent_rank:
        attention += (width + keys) * shape.query_rank or width * keys
        attention += width * (shape.latent_rank + shape.rope_length)
        expanded = shape.key_length - shape.rope_length + shape.value_length
        attention += shape.latent_rank * shape.heads * expanded
    else:
        attention += width * (keys + shape.kv_heads * (shape.key_length + shape.value_length))
    if not shape.experts or layer < shape.dense_layers:
        return attention + 3 * width * shape.feed_forward, 0
    shared = width * (3 * shape.shared_feed_forward + shape.experts)
    return attention + shared, 3 * width * shape.expert_feed_forward * shape.experts


def parameters(shape: Shape) -> int:
    tables = shape.vocabulary * shape.embedding * (1 if shape.tied else 2)
    return tables + sum(sum(layer_parameters(shape, layer)) for layer in range(shape.layers))


def from_shape(shape: Shape, quantization: str) -> Weights:
    body, table = _BITS.get(quantization, (bits(quantization), bits(quantization)))
    expert = _MXFP4_BITS if quantization == "mxfp4" else body
    counts = [layer_parameters(shape, layer) for layer in range(shape.layers)]
    layers = tuple(round((dense * body + routed * expert) / 8) for dense, routed in counts)
    words = shape.vocabulary * shape.embedding
    output = round(words * max(table, _OUTPUT_BITS) / 8)
    embedding = output if shape.tied else round(words * table / 8)
    total = sum(layers) + embedding + (0 if shape.tied else output)
    return Weights(
        layers, tuple(round(n * expert / 8) for _, n in counts), output, embedding, total
    )


def from_tensors(shape: Shape, sizes: Mapping[str, int]) -> Weights:
    """What belongs to no layer, such as a vision tower, counts only in the total."""
    layers, experts = [0] * shape.layers, [0] * shape.layers
    for name, size in sizes.items():
        if (match := re.match(r"blk\.(\d+)\.", name)) and int(match[1]) < shape.layers:
            layers[int(match[1])] += size
            experts[int(match[1])] += size * ("_exps" in name)
    embedding = sizes.get("token_embd.weight", 0)
    output = sizes.get("output.weight", embedding)
    total = sum(sizes.values())
    return Weights(tuple(layers), tuple(experts), output, embedding, total, exact=True)
