"""A Compose file with the volume, port and devices of Ollama's own Docker instructions."""

import re
from pathlib import PurePosixPath
from typing import Any

import yaml

from tuner.core.progress import Progress
from tuner.estimate.cards import makes_in
from tuner.export.handover import EVERY_MODEL, Handover, comments
from tuner.knobs.drafting import DRAFT_MODEL
from tuner.system.quoting import posix_command

_ADDRESS = "127.0.0.1:11434"
_NVIDIA = [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]
_DEVICES: dict[str, dict[str, Any]] = {
    "nvidia": {"deploy": {"resources": {"reservations": {"devices": _NVIDIA}}}},
    "amd": {"devices": ["/dev/kfd", "/dev/dri"]},
    "other": {"devices": ["/dev/dri"]},  # for Vulkan
}
_UNKNOWN_MAKE = (
    "The server used a GPU whose make it doesn't show, and this asks for NVIDIA's. For AMD's, add "
    "-rocm to the image, and put `devices: [/dev/kfd, /dev/dri]` in the place of `deploy`."
)
_NO_GPU = "Docker Desktop can't use this GPU, so a container will be far slower than was timed."


def compose_file(handover: Handover, progress: Progress) -> str:
    variables = handover.plain_variables(progress)
    makes, warnings = _makes(handover)
    service: dict[str, Any] = {
        "image": _image(handover, makes),
        "environment": {name: _text(value) for name, value in variables.items()},
        "ports": [f"{_ADDRESS}:11434"],
        "volumes": ["ollama:/root/.ollama", *_draft_mount(variables)],
    }
    for make in ("other", "amd", "nvidia"):
        service |= _DEVICES[make] if make in makes else {}
    for warning in warnings:
        progress.warn(warning)
    document = {"services": {"ollama": service}, "volumes": {"ollama": {"name": "ollama"}}}
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**16)
    return comments([*handover.header, *warnings, *_how(handover)]) + text


def _makes(handover: Handover) -> tuple[set[str], list[str]]:
    """Of the GPUs that the container needs, and what the user must know about them."""
    machine, memory = handover.study.record.machine, handover.trial.outcome.memory
    names = [card.name for card in machine.gpus] or [share.name for share in memory.shares]
    if not names:
        return ({"nvidia"}, [_UNKNOWN_MAKE]) if memory.gpu_bytes else (set(), [])
    unnamed = "nvidia" if machine.driver else "other"  # as of a Quadro; only NVML gives a driver
    makes = {make for name in names for make in makes_in(name) or {unnamed}}
    if machine.system.startswith("Windows") and "nvidia" in makes:
        return {"nvidia"}, []
    if "apple" in makes or machine.system.startswith(("Windows", "Darwin")):
        return set(), [_NO_GPU]
    return {make if make in _DEVICES else "other" for make in makes}, []


def _image(handover: Handover, makes: set[str]) -> str:
    record = handover.study.record
    by_vulkan = any("RADV" in card.name for card in record.machine.gpus)
    rocm = "amd" in makes and "nvidia" not in makes and not by_vulkan
    if re.fullmatch(r"(?!0\.0\.0)\d+\.\d+\.\d+", record.ollama_version):
        return f"ollama/ollama:{record.ollama_version}{'-rocm' * rocm}"
    return f"ollama/ollama:{'rocm' if rocm else 'latest'}"


def _draft_mount(variables: dict[str, str]) -> list[dict[str, Any]]:
    file = variables.get(DRAFT_MODEL.variable, "")
    mount = {"type": "bind", "source": _text(file), "target": _text(file), "read_only": True}
    return [mount] if PurePosixPath(file).is_absolute() else []


def _how(handover: Handover) -> list[str]:
    trial = handover.trial_option
    apply = ["tune", "apply", "--name", handover.model_name, "--host", _ADDRESS, *trial]
    getting_in = [[*apply, "--", handover.study.name]]
    if handover.host and (tag := handover.model_source.tag):  # its weights aren't here to send
        getting_in.insert(0, ["docker", "compose", "exec", "ollama", "ollama", "pull", tag])
    return [
        EVERY_MODEL,
        "Install: copy `environment` into your own Compose file, and run `docker compose up -d`.",
        "  If you have none, stop your Ollama, save this as compose.yaml, and run the same.",
        "  Then get the model in, with the study's --storage if it had one:",
        *(f"  {posix_command(command)}" for command in getting_in),
        "Undo: take the variables out, and run it again. The volume keeps the models.",
    ]


def _text(value: str) -> "_Quoted":
    return _Quoted(value.replace("$", "$$"))


class _Quoted(str):
    """Compose reads a newer YAML than PyYAML writes, and would take a bare 1e3 for a number."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)
