"""Find Ollama settings that are measurably faster, with the same answers.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.commands.compare import compare
    from tuner.commands.tune import tune
    from tuner.core.errors import BadInput, TunerError
    from tuner.study.model_choice import ModelChoice
    from tuner.study.result import Result

__all__ = ["BadInput", "ModelChoice", "Result", "TunerError", "compare", "tune"]

_HOMES = {
    "BadInput": "tuner.core.errors",
    "ModelChoice": "tuner.study.model_choice",
    "compare": "tuner.commands.compare",
    "Result": "tuner.study.result",
    "TunerError": "tuner.core.errors",
    "tune": "tuner.commands.tune",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `tune --help` doesn't wait for Optuna.
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
