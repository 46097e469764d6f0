"""Whether the model thinks before it answers. Only the user's own check can judge that."""

from tuner.knobs.definition import Knob, Need, Place, Prior

THINK = Knob(
    "think",
    bool,
    Place.CLIENT,
    "Lets the model think first, where `true` leaves the requests as they are.",
    needs=Need(
        "requests on Ollama's own routes, to which the model answers by thinking",
        lambda has: has.thinks,
        usual=True,
    ),
    auto=lambda facts: [False],
    check=lambda value, facts: False if value is False else None,
    takes_memory=False,
    prior=Prior(0.02, 0.1),  # beyond the answers' lengths, which are known
)
