"""A Compose file with the volume and port of Ollama's own Docker instructions."""

import re
from typing import Any

import yaml

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments

_HOW = (
    EVERY_MODEL,
    "Install: copy `environment` into your own Compose file, and run `docker compose up -d`.",
    "  If you have none, stop your Ollama, save this as compose.yaml, and run the same.",
    "Undo: take the variables out, and run it again. The volume keeps the models.",
)


def compose_file(handover: Handover, progress: Progress) -> str:
    record, variables = handover.study.record, handover.plain_variables(progress)
    released = re.fullmatch(r"(?!0\.0\.0)\d+\.\d+\.\d+", record.ollama_version)
    service: dict[str, Any] = {
        "image": f"ollama/ollama:{record.ollama_version if released else 'latest'}",
        "environment": {name: _Quoted(text.replace("$", "$$")) for name, text in variables.items()},
        "ports": ["127.0.0.1:11434:11434"],
        "volumes": ["ollama:/root/.ollama"],
    }
    if record.machine.gpus:
        devices = [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    document = {"services": {"ollama": service}, "volumes": {"ollama": {"name": "ollama"}}}
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**16)
    return comments([*handover.header, *_HOW]) + text


class _Quoted(str):
    """Compose reads a newer YAML than PyYAML writes, and would take a bare 1e3 for a number."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)
