"""Finding the model that `tune plan` is asked about: in a file, in Ollama's store or by name."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import BadInput, TunerError, did_you_mean
from tuner.core.progress import Progress
from tuner.core.quantization import type_in
from tuner.estimate import configs, models, weights
from tuner.estimate.plan import Subject
from tuner.ollama import gguf
from tuner.ollama.installation import Installation, find_installation
from tuner.ollama.model import Model
from tuner.ollama.store import Store
from tuner.servers.read_back_gpus import sized
from tuner.system.files import read_text

_USUAL_DRAFT_TOKENS = 4  # Ollama's, for a model with a draft file
_MLX_TYPES = ("nvfp4", "mxfp8", "int4", "int8")


def installation() -> Installation:
    # Only its store and settings are wanted. Naming a program keeps one from being fetched.
    return find_installation(sys.executable, Progress())


def find(name: str) -> Subject:
    path = Path(name).expanduser()
    with suppress(OSError):  # a name can be too long for a path
        if name and path.is_file() and gguf.is_gguf(path):
            return _from_header(name, gguf.read_parts(path), path.stat().st_size)
        if name and path.exists():
            return _from_config(name, path / "config.json" if path.is_dir() else path)
    if path.is_absolute() or name.startswith((".", "~")):
        raise BadInput(f"There is no file or folder {name}. Check the path.")
    stored = None
    with suppress(TunerError):  # the table needs no store
        stored = Store(installation().store, users=True).find(name)
    if stored:
        return _from_store(stored)
    if known := models.look_up(name):
        return _from_table(name, known)
    if "embed" in name.lower():
        raise BadInput(
            f"{name} seems to be an embedding model, and `tune plan` estimates only models that "
            "write answers. Give --model one of those."
        )
    tags = models.tags_of(name)
    hint = f" Its known tags are {', '.join(tags)}." if tags else ""
    raise BadInput(
        f"{name} is no file, no model in your Ollama and no well-known model."
        f"{did_you_mean(name, tags or models.MODELS)}{hint} `tune plan --list` shows those. For "
        "any other, give a folder with its config.json, or just its size, like 14B or 30B-A3B."
    )


def installed() -> tuple[list[Subject], list[str]]:
    """The store's models that have an estimate, and the names of the others."""
    store = Store(installation().store, users=True)
    found, others = [], []
    for name in store.names():
        subject = None
        with suppress(BadInput):  # one that is damaged, or in the cloud
            subject = _from_store(store.read(name))
        if subject and subject.shape:
            found.append(subject)
        else:
            others.append(str(name))
    return found, others


def well_known() -> list[Subject]:
    return [_from_table(name, known) for name, known in models.KNOWN.items() if known.ranked]


def _from_table(name: str, known: models.Known) -> Subject:
    shape, kind = known.shape, known.quantization
    sizes = None
    if kind and known.listed_gb:
        sizes = weights.as_listed(shape, weights.from_shape(shape, kind), known.listed_gb)
    is_tag = known.match == "name" and (":" in name or name in known.name.split(":"))
    return Subject(
        known.name if known.match == "name" else name,
        shape.architecture,
        shape,
        kind,
        sizes,
        like=known.name if known.match != "name" else None,
        guessed=known.match == "size",
        from_library=is_tag and "/" not in name and "qat" not in name.lower(),
        mlx="mlx" in name.lower() or kind in _MLX_TYPES,
        tag=name if is_tag else None,
    )


def _from_store(model: Model) -> Subject:
    if model.runs_on_mlx:
        if not (known := models.look_up(model.label)):
            raise BadInput(
                f"{model.label} runs on MLX, and isn't a well-known model. Give --model a folder "
                "with its config.json."
            )
        kind = type_in(str(model.config.get("file_type"))) or known.quantization
        subject = _from_table(model.label, replace(known, quantization=kind, listed_gb=None))
        return replace(subject, label=model.label, mlx=True, tag=model.label, installed=True)
    subject = _from_header(model.label, model.header, model.weights.size)
    subject = replace(subject, tag=model.label, installed=True)
    if not subject.shape or not (sizes := subject.weights):
        return subject
    projector = sum(layer.size for layer in model.of_kind("projector"))
    draft = sum(layer.size for layer in model.of_kind("draft"))
    asked = model.parameters.get("draft_num_predict", _USUAL_DRAFT_TOKENS if draft else 0)
    return replace(
        subject,
        shape=replace(subject.shape, projector=(sizes.projector + projector) // 2),
        weights=replace(
            sizes,
            projector=sizes.projector + projector,
            draft=sizes.draft + draft,
            total=sizes.total + projector + draft,
        ),
        draft_tokens=max(int(asked), 0) if draft or sizes.draft else 0,
    )


def _from_header(label: str, header: gguf.Header, file_bytes: int) -> Subject:
    shape, sizes = sized(header) or (None, None)
    return Subject(label, header.architecture, shape, header.quantization, sizes, file_bytes)


def _from_config(label: str, path: Path) -> Subject:
    fix = "Give --model a GGUF file, or a folder with the model's config.json from Hugging Face."
    if not path.is_file():
        raise BadInput(f"{path.parent} has no config.json. {fix}")
    try:
        config = json.loads(read_text(path, "model's config"))
        if not isinstance(config, dict) or not config.get("model_type"):
            raise ValueError("it has no model_type")
        return Subject(label, str(config["model_type"]), configs.from_config(config))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is no model's config: {error}. {fix}") from error
