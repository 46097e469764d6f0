"""How attention is computed, and how its cache is stored."""

from tuner.knobs.definition import Harm, Implies, Knob, Need, Place, Prior, Proposal

_FLASH = Need(
    "a GPU, or Ollama 0.11.5 or later",
    lambda has: has.gpu or has.flash_attention_on_cpu,
    reason="this Ollama has no flash attention for this model and hardware",
    usual=True,
)

FLASH_ATTENTION = Knob(
    "flash_attention",
    bool,
    Place.SERVER,
    "Computes attention in blocks, which takes less memory for a long context.",
    variable="OLLAMA_FLASH_ATTENTION",
    needs=_FLASH,
    always_read=True,
    always_known=True,
    prior=Prior(0.15, 0.08),
    harm=Harm("makes a long context take more memory", when=lambda is_on: not is_on),
)


def _quantizes_cache(proposal: Proposal) -> bool:
    return proposal.changed.get("kv_cache_type") not in (None, "f16")


KV_CACHE_TYPE = Knob(
    "kv_cache_type",
    str,
    Place.SERVER,
    "The precision of the context's cache, where `q8_0` and `q4_0` turn flash attention on.",
    variable="OLLAMA_KV_CACHE_TYPE",
    needs=_FLASH,
    values=("f16", "q8_0", "q4_0"),
    always_read=True,
    # Without it a quantized cache is silently ignored, or fails to load.
    implies=(Implies("flash_attention", _quantizes_cache),),
    changes_answers=True,
    takes_memory=True,
    prior=Prior(0.08, 0.04),
    harm=Harm(
        "changes answers, and its drift was measured for this model alone",
        to="text",
        when=lambda kind: kind != "f16",
    ),
)
