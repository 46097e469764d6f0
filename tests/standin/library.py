"""What a name means to the stand-in, and what its API says of that."""

import hashlib
import json
import urllib.request
from dataclasses import dataclass

from tests.standin import store
from tests.standin.models import FILES, MODELS, Model, metadata, tensor_bytes, tensors


class Refused(Exception):
    """An HTTP status and Ollama's words."""


@dataclass
class Stored:
    name: str
    digest: str
    model: Model
    stated_type: str
    parameters: dict
    blob: str
    runner: str

    @property
    def quantization(self):
        played = store.MLX_TYPES.get(self.stated_type.lower(), self.stated_type)
        return next(kind for kind in FILES if kind.upper() == played.upper())

    @property
    def size(self):
        return sum(tensor_bytes(*rest) for _, *rest in tensors(self.model, self.quantization))


class Library:
    def __init__(self, root, has_lists, on_a_mac):
        self.root, self.has_lists = root, has_lists
        self.layouts = [store.NEWER, store.OLDER] if has_lists else [store.OLDER]
        self.preferred = ["mlx", "llamacpp", "ggml"] if on_a_mac else ["llamacpp", "ggml", "mlx"]

    def find(self, name, runner=None):
        children = self._children(name)
        for wanted in [runner] if runner and self.has_lists else self.preferred:
            if found := [child for child in children if child.runner == wanted]:
                return found[0]
        raise Refused(500, f"no compatible manifest found for runners: {runner}")

    def tags(self):
        names = store.names(self.root, self.layouts)
        return [self.row(self.find(name)) for name in names if self._children(name)]

    def pull(self, name, runner):
        """Only a list is pulled, and only from a test's own registry."""
        host, path = name.split("/", 1)
        repository, tag = path.split(":")
        assert host.startswith("127.0.0.1:")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(item):
            with opener.open(f"http://{host}/v2/{repository}/{item}") as answer:
                return answer.read()

        listed = get(f"manifests/{tag}")
        offered = {child["runner"]: child["digest"] for child in json.loads(listed)["manifests"]}
        chosen = next(filter(offered.get, [runner] if runner else self.preferred))
        manifest = json.loads(child := get(f"blobs/{offered[chosen]}"))
        store.keep_pulled(self.root, name, listed, child)
        for layer in (manifest["config"], *manifest["layers"]):
            store.blob(self.root, layer["digest"]).write_bytes(get(f"blobs/{layer['digest']}"))
        return {"status": "success"}

    def convert(self, stored):
        """As 0.40.2 does on an old model's first use, which touches the blobs that it reuses."""
        if self.has_lists and stored.runner == "ggml":
            (self.root / "blobs" / stored.blob).touch()

    def row(self, stored):
        details = {
            "format": "safetensors" if stored.runner == "mlx" else "gguf",
            "family": stored.model.family,
            "quantization_level": stored.stated_type,
        }
        details |= {"runner": stored.runner} if self.has_lists else {}
        named = {"name": stored.name, "model": stored.name}
        return named | {"size": stored.size, "digest": stored.digest, "details": details}

    def show(self, name, runner):
        stored, children = self.find(name, runner), self._children(name)
        info, source = (
            metadata(stored.model, stored.quantization),
            self.root / "blobs" / stored.blob,
        )
        if stored.runner == "mlx":
            del info["general.file_type"]
            source = stored.name
        listed = [
            {"digest": f"sha256:{child.digest}", "runner": child.runner}
            | ({"selected": True} if child == stored else {})
            for child in children
        ]
        return {
            "modelfile": f"FROM {source}\n",
            "details": self.row(stored)["details"],
            "model_info": info,
            "parameters": "\n".join(
                f"{k:30} {json.dumps(v)}" for k, v in stored.parameters.items()
            ),
            "capabilities": ["completion"],
        } | ({"manifests": listed} if len(listed) > 1 else {})

    def _children(self, name):
        path = store.path_of(self.root, name, self.layouts)
        if not path or not path.is_file():
            raise Refused(404, f"model '{name.removesuffix(':latest')}' not found")
        name = name if ":" in name else f"{name}:latest"
        if listed := json.loads(path.read_text()).get("manifests"):
            blobs = {child["runner"]: store.blob(self.root, child["digest"]) for child in listed}
            return [self._read(name, at, runner) for runner, at in blobs.items() if at.is_file()]
        return [self._read(name, path)]

    def _read(self, name, path, runner=None):
        manifest = json.loads(path.read_text())
        config = json.loads(store.blob(self.root, manifest["config"]["digest"]).read_text())
        layers = {
            entry["mediaType"].rpartition(".")[2]: store.blob(self.root, entry["digest"])
            for entry in manifest["layers"]
        }
        return Stored(
            name=name,
            digest=hashlib.sha256(path.read_bytes()).hexdigest(),
            model=MODELS[config["plays"]],
            stated_type=config["file_type"],
            parameters=json.loads(layers["params"].read_text()) if "params" in layers else {},
            blob=(layers.get("model") or layers["tensor"]).name,
            runner=runner or manifest.get("runner") or ("mlx" if "tensor" in layers else "ggml"),
        )
