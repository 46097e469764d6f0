"""What really runs after a load, by the server's API and its log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.core.outcome import GpuShare, Memory, context_of
from tuner.core.sizing import LLAMA_SERVER
from tuner.core.values import Config
from tuner.knobs import KNOBS, Place, knob, setting
from tuner.knobs import config as configs
from tuner.knobs.facts import Capabilities, Mismatch
from tuner.ollama.devices import Device
from tuner.ollama.log.allocation import Projection
from tuner.ollama.log.events import CACHE, COMPUTE
from tuner.ollama.log.load import Load
from tuner.ollama.model import FILE_KINDS, Model
from tuner.servers.read_back_gpus import placement_settings

_AS_ASKED = (Place.MODEL, Place.CLIENT)
_FROM_BUFFERS = {name for name, row in KNOBS.items() if row.from_buffers}
_PLACED = [name for name, row in KNOBS.items() if row.settled_anew and not row.always_read]


@dataclass(frozen=True)
class Loaded:
    config: Config
    model: Model
    name: str
    effective: Config  # lacks what couldn't be read back
    memory: Memory
    seconds: float
    restart_seconds: float | None  # None where the server was running as needed
    capabilities: Capabilities
    engine: str = ""
    devices: tuple[Device, ...] = ()
    listed_as_on_gpu: bool = False  # wholly, by /api/ps
    projection: Projection | None = None

    @property
    def context(self) -> int | None:
        return context_of(self.config, self.effective)


def effective_settings(
    config: Config,
    model: Model,
    load: Load,
    listed: Mapping[str, Any],
    devices: Sequence[Device],
    shares: Sequence[GpuShare],
) -> Config:
    """`listed` is the model's row in /api/ps."""
    effective = {name: value for name, value in load.settings.items() if knob(name).always_read}
    effective |= {n: config[n] for n in KNOBS if n in config and knob(n).place in _AS_ASKED}
    if listed.get("context_length"):
        effective.setdefault("num_ctx", listed["context_length"])
    if not devices and not listed.get("size_vram"):
        effective["num_gpu"] = 0
    asked = {setting(name): value for name, value in config.items()}
    # Few searches name these, and a trial stores them only where it does.
    rare = {name: value for name, value in load.settings.items() if not knob(name).always_read}
    rare |= placement_settings(asked | effective, model.header, devices, shares)
    if load.held == {}:  # the model is on the CPU, so no placement took effect
        rare |= dict.fromkeys(_PLACED)
    readable = (name for name in config if setting(name) in rare and _is_comparable(name, config))
    effective |= {name: rare[setting(name)] for name in readable}
    # No log confirms an arbitrary variable, but two values of it are two configurations.
    return effective | {
        name: value
        for name, value in config.items()
        if name not in effective
        and (name not in KNOBS or (value is None and name in _FROM_BUFFERS))
    }


def _is_comparable(name: str, config: Config) -> bool:
    """Under `env` a value is any text, and the log is read only for what a knob can be."""
    row, asked = knob(setting(name)), config[name]
    is_a_choice = not row.values or asked is None or asked in row.values
    return name in KNOBS or (row.type is str and is_a_choice)


def model_bytes(model: Model, load: Load, listed: Mapping[str, Any]) -> int | None:
    """From 0.30, /api/ps leaves out a second cache, and experts that were moved to the CPU."""
    size: int | None = listed.get("size")
    if size is None or load.engine != LLAMA_SERVER:
        return size
    files = sum(layer.size for layer in model.of_kind(*FILE_KINDS))
    return max(size, files + load.at_least(CACHE, COMPUTE))


def ignored_knobs(loaded: Loaded, baseline: Config) -> list[str]:
    """The changes from the baseline that the server didn't make."""
    layers = loaded.model.header.layers
    ignored = []
    for name, asked in configs.changes(loaded.config, baseline).items():
        ran = loaded.effective.get(name, asked)
        if asked is None or ran == asked:
            continue
        mismatch = Mismatch(asked=asked, ran=ran, context=loaded.context, layers=layers)
        if not knob(name).tolerates(mismatch):
            ignored.append(name)
    return ignored
