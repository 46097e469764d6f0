"""The stand-in's store, in either layout."""

import hashlib
import json
from pathlib import Path

from tests.standin.models import MODELS, gguf_of

OLDER, NEWER = "manifests/registry.ollama.ai", "manifests-v2/ollama.com"
MLX_TYPES = {"nvfp4": "q4_0", "mxfp8": "q8_0"}  # and those that they are played as


def stock(store, name, *quantizations, called=None, layout=OLDER, **parameters):
    """Put a model in a store: the first quantization as NAME, the others as NAME-TYPE."""
    store, model = Path(store), MODELS[name]
    for index, kind in enumerate(quantizations):
        is_mlx = kind in MLX_TYPES
        config = {"model_family": model.family, "file_type": kind.upper(), "plays": name}
        config |= {"model_format": "safetensors"} if is_mlx else {}
        weights = ("tensor", kind.encode()) if is_mlx else ("model", gguf_of(model, kind))
        layers = [_layer(store, *weights)]
        layers += [_layer(store, "params", json.dumps(parameters).encode())] if parameters else []
        config = _layer(store, "config", json.dumps(config).encode())
        tag = f"{name}-{kind}" if index else name
        _write(_path(store, called or tag, layout), {"config": config, "layers": layers})
    return store


def combine(store, name, **models):
    """One name for a model of each runner."""
    children = [
        {
            "digest": _layer(store, "", path_of(store, model).read_bytes())["digest"],
            "runner": runner,
        }
        for runner, model in models.items()
    ]
    _write(_path(store, name, NEWER), {"manifests": children})


def path_of(store, name, layouts=(NEWER, OLDER)):
    if name.startswith("sha256-"):
        return blob(store, name.removesuffix(":latest"))
    return next(filter(Path.is_file, (_path(store, name, layout) for layout in layouts)), None)


def names(store, layouts):
    paths = (path for layout in layouts for path in (store / layout).glob("*/*/*"))
    spelled = (f"{p.parts[-3]}/{p.parts[-2]}:{p.name}".removeprefix("library/") for p in paths)
    return sorted(set(spelled))


def blob(store, digest):
    return store / "blobs" / digest.replace(":", "-")


def _path(store, name, layout):
    name = name.removeprefix("registry.ollama.ai/")
    name = name if "/" in name else f"library/{name}"
    return store / layout / (name if ":" in name else f"{name}:latest").replace(":", "/")


def _layer(store, kind, data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    blob(store, digest).write_bytes(data)
    return {
        "mediaType": f"application/vnd.ollama.image.{kind}",
        "digest": digest,
        "size": len(data),
    }


def _write(path, manifest):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, **manifest}))
