"""The settings that a study can search. Each is one `Knob` in the file for its subject."""

from tuner.knobs.definition import Cost, Knob, Place
from tuner.knobs.table import ENV_PREFIX, KNOBS, knob, setting

__all__ = ["ENV_PREFIX", "KNOBS", "Cost", "Knob", "Place", "knob", "setting"]
