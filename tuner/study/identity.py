"""What makes two runs one study. Budgets and limits are no part of it."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from tuner.hardware.machine import Machine
from tuner.ollama.variables import CHOOSING_DEVICES
from tuner.space.spec import Spec
from tuner.workload.workload import Workload

Identity = dict[str, Any]


def identity_of(
    *,
    model_digest: str,
    variants: Mapping[str, str],
    workload: Workload,
    objective: str,
    spec: Spec,
    min_context: int,
    server_changes: bool,
    ollama_version: str,
    settings: Mapping[str, str],
    machine: Machine,
) -> Identity:
    """Its keys are shown to the user, when they differ. Like machines have the same one."""
    parts = {
        "model": model_digest[:16],
        "quantizations": {name: digest[-16:] for name, digest in variants.items()},
        "prompt": sorted(source.sha256[:16] for source in workload.sources()),
        "--objective": objective,
        "--concurrency": workload.clients,
        "--answer-tokens": workload.answer_tokens,
        "--client-option": workload.client_options,
        "--think": workload.think,
        "search space": spec,
        "--min-context": min_context,
        "--no-server-changes": not server_changes,
        "Ollama version": ollama_version,
        "server settings": {n: text for n, text in settings.items() if n not in CHOOSING_DEVICES},
        "system": machine.system,
        "processor": [machine.cpu, f"{machine.cores} cores", f"{machine.threads} threads"],
        "GiB of memory": machine.memory_gib,
        "GPUs": [f"{gpu.name}, {(gpu.memory_bytes or 0) / 2**30:.0f} GiB" for gpu in machine.gpus],
        "driver": machine.driver,
    }
    return dict(json.loads(json.dumps(parts)))


def derived_name(model_label: str, identity: Identity) -> str:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return f"{slug(PurePath(model_label).name.removesuffix(':latest'))}-{digest[:8]}"


def slug(text: str, longest: int = 48) -> str:
    """Fit for a folder's name and a model's."""
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower())[:longest].strip("-._") or "model"


def differences(stored: Identity, now: Identity) -> list[str]:
    return [
        f"{name} was {json.dumps(stored.get(name))}, and is {json.dumps(now.get(name))}"
        for name in stored | now
        if stored.get(name) != now.get(name)
    ]
