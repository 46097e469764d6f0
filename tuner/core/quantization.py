"""Names of weight and cache types, and how precise each is."""

import re

# By GGUF's `general.file_type` number: the name, and roughly the bits that a weight takes.
FILE_TYPES = {
    0: ("f32", 32.0),
    1: ("f16", 16.0),
    2: ("q4_0", 4.5),
    3: ("q4_1", 5.0),
    4: ("mxfp4", 4.3),  # Ollama's own files of gpt-oss took this number, which GGUF had retired
    7: ("q8_0", 8.5),
    8: ("q5_0", 5.5),
    9: ("q5_1", 6.0),
    10: ("q2_K", 3.2),
    11: ("q3_K_S", 3.6),
    12: ("q3_K_M", 4.0),
    13: ("q3_K_L", 4.3),
    14: ("q4_K_S", 4.7),
    15: ("q4_K_M", 4.9),
    16: ("q5_K_S", 5.6),
    17: ("q5_K_M", 5.7),
    18: ("q6_K", 6.6),
    19: ("iq2_XXS", 2.4),
    20: ("iq2_XS", 2.6),
    21: ("q2_K_S", 3.0),
    22: ("iq3_XS", 3.5),
    23: ("iq3_XXS", 3.3),
    24: ("iq1_S", 2.0),
    25: ("iq4_NL", 4.7),
    26: ("iq3_S", 3.7),
    27: ("iq3_M", 3.8),
    28: ("iq2_S", 2.7),
    29: ("iq2_M", 2.9),
    30: ("iq4_XS", 4.5),
    31: ("iq1_M", 2.1),
    32: ("bf16", 16.0),
    36: ("tq1_0", 1.7),
    37: ("tq2_0", 2.1),
    38: ("mxfp4", 4.3),
    39: ("nvfp4", 4.5),
    40: ("q1_0", 1.1),
    41: ("q2_0", 2.3),
}
_MLX_TYPES = {"int4": 4.5, "mxfp8": 8.25, "int8": 8.5}
_BITS = dict(FILE_TYPES.values()) | _MLX_TYPES
_SPELLINGS = {name.lower(): name for name in _BITS}
_SPELLINGS |= {"fp16": "f16", "fp32": "f32", "bfloat16": "bf16", "mxfp4_moe": "mxfp4"}
_IN_A_NAME = re.compile(
    rf"(?<![a-z0-9])({'|'.join(sorted(_SPELLINGS, key=len, reverse=True))}|q\d)(?![a-z0-9])",
    re.IGNORECASE,
)


def canonical(name: str) -> str | None:
    return _SPELLINGS.get(name.lower())


def known_names() -> list[str]:
    return list(_BITS)


def bits(name: str) -> float:
    """Bits per weight, or 0 for a name that is no known type."""
    return _BITS.get(name, 0.0)


def type_in(name: str) -> str | None:
    """The quantization that a model's name or tag states."""
    match = _IN_A_NAME.search(name)
    return canonical(match[0]) if match else None


def without_type(name: str) -> str:
    """A model's name or tag with any quantization taken out: `8b-q4_K_M` gives `8b`."""
    return _IN_A_NAME.sub("", name).strip("-_.")
