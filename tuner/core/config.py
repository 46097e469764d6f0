"""A configuration: a value for each knob, with None for one that is left to Ollama."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tuner.core.knobs import ENV_PREFIX, KNOBS, Place, knob, setting
from tuner.core.quantization import bits

Value = bool | int | str | None
Config = dict[str, Value]

PARALLEL_SPLITS = ("row", "tensor")


def key(config: Config) -> str:
    return json.dumps(config, sort_keys=True)


def from_key(name: str) -> Config:
    return dict(json.loads(name))


def changes(config: Config, baseline: Config) -> Config:
    return {name: value for name, value in config.items() if value != baseline.get(name)}


def at(place: Place, config: Config) -> Config:
    return {name: value for name, value in config.items() if knob(name).place is place}


def answer_changing(config: Config) -> Config:
    return {name: value for name, value in config.items() if knob(name).changes_answers}


def lossy_changes(config: Config, baseline: Config) -> Config:
    """Changes that may damage answers: all that can alter them, bar a step up in precision."""

    def more_precise(name: str) -> bool:
        new, old = bits(str(config[name])), bits(str(baseline.get(name) or "f16"))
        return name in KNOBS and new >= old > 0

    altering = answer_changing(changes(config, baseline))
    return {name: value for name, value in altering.items() if not more_precise(name)}


def request_options(config: Config) -> dict[str, Value]:
    return {name: value for name, value in at(Place.REQUEST, config).items() if value is not None}


def server_variables(config: Config) -> dict[str, str]:
    return {
        knob(name).variable: str(int(value) if isinstance(value, bool) else value)
        for name, value in at(Place.SERVER, config).items()
        if value is not None
    }


def variant(config: Config) -> str:
    """Stands for the weights that a configuration runs."""
    return f"runner {config['runner']}" if config.get("runner") else str(config["quantization"])


def names_gpu(word: str, gpu_id: str) -> bool:
    """The start of a UUID stands for the whole. That of a number doesn't."""
    return word == gpu_id or (word.startswith(("GPU-", "MIG-")) and gpu_id.startswith(word))


def chosen_gpus(config: Config) -> list[str]:
    """Empty where all may be used."""
    listed = str(config.get("gpus") or config.get("rocm_gpus") or "")
    return [word.strip() for word in listed.split(",") if word.strip()]


def proportions(config: Config) -> tuple[float, ...]:
    parts = tuple(map(float, re.findall(r"\d+\.?\d*", str(config.get("tensor_split") or ""))))
    return parts if any(parts) else ()


def pins_placement(config: Config) -> bool:
    """Whether Ollama must load it as it is, and can't move layers out until it fits."""
    fixing = config.get("cpu_moe_layers") or config.get("tensor_split")
    parallel = config.get("split_mode") in PARALLEL_SPLITS
    return int(config.get("num_gpu") or 0) > 0 or bool(fixing) or parallel


def speculates(config: Config) -> bool:
    return any(setting(n) == "speculation" and v not in (None, "none") for n, v in config.items())


def from_user(name: str, options: Mapping[str, Any], variables: Mapping[str, str]) -> Value:
    """The value that the user's model, client or server gives a knob, as Ollama reads it."""
    row = knob(name)
    if row.place is Place.REQUEST:
        value = options.get(name)
        return row.type(value) if isinstance(value, int | float) else None
    text = variables.get(row.variable, "").strip().strip("\"'")
    if not text:
        return None
    if row.type is bool:
        return text not in ("0", "f", "F", "false", "False", "FALSE")  # even "off" means on
    if row.type is int:
        return int(text) if text.isdecimal() else None
    return text.lower() if row.values else text


def nested(config: Config) -> dict[str, Any]:
    """The shape that users know from YAML, with other variables under `env`."""
    shown: dict[str, Any] = {name: config[name] for name in config if name in KNOBS}
    for name, value in config.items():
        if name.startswith(ENV_PREFIX):
            shown.setdefault("env", {})[knob(name).variable] = value
    return shown


def show_value(value: Value) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else str(value)


def describe(config: Config) -> str:
    return ", ".join(
        f"{name.removeprefix(ENV_PREFIX)} {show_value(value)}" for name, value in config.items()
    )
