"""A study's name, which follows from its identity, and names made from that."""

import hashlib
import json
import re
from pathlib import PurePath

from tuner.storage.schema import dump
from tuner.study.identity import Identity

_MAX_FOLDER_BYTES = 200
# The other fields of an identity are told by their own names, or as the options that set them.
_LABELS = {
    "prompts": "prompt",
    "space": "search space",
    "ollama_version": "Ollama version",
    "server_settings": "server settings",
    "memory_gib": "GiB of memory",
    "gpus": "GPUs",
    "runner_config": "llama.cpp's config.ini",
    "client_options": "--client-option",
}
_OPTIONS = (
    "objective concurrency answer_tokens think min_context no_server_changes host serve_command"
)


def derived_name(model_label: str, identity: Identity, more: str = "") -> str:
    digest = _digest(json.dumps(dump(identity), sort_keys=True) + more)
    return f"{slug(PurePath(model_label).name.removesuffix(':latest'))}-{digest}"


def slug(text: str) -> str:
    """Fit for a model's name."""
    return re.sub(r"[^a-z0-9_.]+", "-", text.lower())[:48].strip("-._") or "model"


def folder_name(study: str) -> str:
    """Studies whose names differ only in case or punctuation have the same one."""
    words = re.sub(r"[^\w.]+", "-", study.lower())
    return words.encode()[:_MAX_FOLDER_BYTES].decode(errors="ignore").strip("-._") or "model"


def unique_folder_name(study: str) -> str:
    return f"{folder_name(study)}-{_digest(study)}"


def differences(stored: Identity, now: Identity) -> list[str]:
    before = dump(stored)
    after = dump(now)
    return [
        f"{_label(name)} was {json.dumps(before.get(name))}, and is {json.dumps(after.get(name))}"
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _label(name: str) -> str:
    return "--" + name.replace("_", "-") if name in _OPTIONS.split() else _LABELS.get(name, name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
