"""How the model's file gets into memory."""

from tuner.core.sizing import OLLAMA_ENGINE
from tuner.knobs.definition import Knob, Need, Place, Prior

USE_MMAP = Knob(
    "use_mmap",
    bool,
    Place.REQUEST,
    "Maps the model's file into memory instead of reading it.",
    needs=Need(
        "a runner other than Ollama's own engine",
        lambda has: has.engine != OLLAMA_ENGINE,
        reason="this model's runner never maps its file",
    ),
    takes_memory=False,
    prior=Prior(0.05, 0.02, memory=0.005),
)
