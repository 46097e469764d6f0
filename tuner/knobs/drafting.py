"""Guessing tokens ahead, for the model to check several in one step.

That rounds differently, and so can change a greedy answer. The drift guard asks for one token
after each fixed prefix, where nothing is drafted. So `changes_answers` would claim a check that
sees nothing.
"""

from tuner.knobs.definition import Knob, Need, Place, Prior
from tuner.knobs.facts import Capabilities, Facts

MIN_REPEATED_SHARE = 0.15
_UNSEEN = "it can change a greedy answer, which the drift guard can't see and `--check` can"


def _can_draft(has: Capabilities) -> bool:
    has_heads = bool(has.model_numbers.get("nextn_predict_layers"))
    return has.llama_server and (has_heads or "draft" in has.model_parts)


DRAFT_NUM_PREDICT = Knob(
    "draft_num_predict",
    int,
    Place.REQUEST,
    f"The tokens that the model's own drafter guesses ahead; {_UNSEEN}.",
    needs=Need("a model that can draft tokens, and Ollama 0.30 or later", _can_draft),
    minimum=0,
    auto=lambda facts: [0, 2, 4, 8],
    prior=Prior(0.02, 0.3),
)


def _nothing_to_copy(facts: Facts) -> str:
    if facts.repeated_share >= MIN_REPEATED_SHARE:
        return ""
    return "the answer repeats too little of the prompt or of itself"


SPECULATION = Knob(
    "speculation",
    str,
    Place.SERVER,
    f"Guesses tokens ahead from n-grams of earlier text; {_UNSEEN}.",
    variable="LLAMA_ARG_SPEC_TYPE",
    needs=Need("Ollama 0.30 or later", lambda has: has.llama_server and has.writes_answers),
    values=("none", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod"),
    auto=lambda facts: ["none", "ngram-simple", "ngram-mod"],
    remembers_answers=True,
    idle=_nothing_to_copy,
    takes_memory=False,
    prior=Prior(0.01, 0.15),
)
