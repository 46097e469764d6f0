"""The stand-in's store, in either layout."""

import hashlib
import json
import os
import sys
from pathlib import Path

from tests.standin.models import MODELS, gguf_of

OLDER, NEWER = "manifests/registry.ollama.ai", "manifests-v2/ollama.com"
MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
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
    """One name for a model of each runner, as pulls of them in this order leave it.

    A model that is None is listed, but was never pulled.
    """
    local = {
        runner: path_of(store, model).read_bytes() for runner, model in models.items() if model
    }
    children = [_child(runner, local.get(runner, runner.encode())) for runner in models]
    listed = {"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": children}
    for child in local.values():
        keep_pulled(store, name, json.dumps(listed).encode(), child)


def as_pulled(store, name):
    """Lay a stored model, the stand-in's or a real one, out as Ollama 0.40 pulls a short tag."""
    store = Path(store)
    layers = json.loads(path_of(store, name).read_bytes())["layers"]
    on_mlx = any(layer["mediaType"].endswith(".tensor") for layer in layers)
    combine(store, name, mlx=name if on_mlx else None, llamacpp=None if on_mlx else name)
    return store


def keep_pulled(store, name, listed, child):
    """The list and the chosen child go among the blobs, and an entry is left for downgrades."""
    kept = [
        _layer(store, "", data) | {"mediaType": kind}
        for kind, data in ((LIST_TYPE, listed), (MANIFEST_TYPE, child))
    ]
    entry = _path(store, name, NEWER)
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.unlink(missing_ok=True)
    if sys.platform == "win32":
        entry.write_bytes(listed)
    else:
        entry.symlink_to(os.path.relpath(blob(store, kept[0]["digest"]), entry.parent))
    manifest = json.loads(child)
    _write(_path(store, name, OLDER), manifest | {"layers": manifest["layers"] + kept})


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


def _child(runner, data):
    return {
        "mediaType": MANIFEST_TYPE,
        "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
        "runner": runner,
        "format": "safetensors" if runner == "mlx" else "gguf",
    }


def _path(store, name, layout):
    name = name.removeprefix("registry.ollama.ai/")
    if name.count("/") == 2:
        host, name = name.split("/", 1)
        layout = Path(layout).with_name(host.replace(":", "%3A") if layout == NEWER else host)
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
    path.unlink(missing_ok=True)  # it may be a link to a blob
    path.write_text(json.dumps({"schemaVersion": 2, **manifest}))
