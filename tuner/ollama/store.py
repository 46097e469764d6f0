"""A folder of manifests and blobs. The user's is only ever read."""

import errno
import json
import os
from dataclasses import astuple
from pathlib import Path

from tuner.core.errors import BadInput, TunerError
from tuner.core.files import write_bytes
from tuner.ollama.model import Layer, Model, Name

LAYER_TYPE = "application/vnd.ollama.image."
MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"


class CannotLink(TunerError):
    pass


class Store:
    def __init__(self, root: Path, *, users: bool = False) -> None:
        self.root, self.users = root, users

    def names(self) -> list[Name]:
        """Newest first."""
        manifests = self.root / "manifests"
        try:
            os.listdir(manifests)  # noqa: PTH208 - glob would hide a refusal
        except FileNotFoundError:
            return []
        except OSError as error:
            raise TunerError(
                f"Can't read Ollama's store {self.root}: {error.strerror}. Get read access "
                "(for the Linux service, join the group `ollama`), or set OLLAMA_MODELS."
            ) from error
        paths = [path for path in manifests.glob("*/*/*/[!.]*") if path.is_file()]
        paths.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
        return [Name(*path.parts[-4:]) for path in paths]

    def find(self, text: str) -> Model | None:
        """Like Ollama, this ignores letter case."""
        wanted = str(Name.parse(text)).lower()
        return next((self.read(name) for name in self.names() if str(name).lower() == wanted), None)

    def read(self, name: Name) -> Model:
        try:
            manifest = json.loads(self.manifest(name).read_bytes())
            config = json.loads(self.blob(manifest["config"]["digest"]).read_bytes())
            layers = [
                Layer(
                    entry["mediaType"].removeprefix(LAYER_TYPE),
                    entry["digest"],
                    entry["size"],
                    self.blob(entry["digest"]),
                )
                for entry in manifest["layers"] or []
            ]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"The model {name} is damaged ({error}). Pull it again.") from error
        return Model(str(name), config, layers, tag=str(name) if self.users else None)

    def link(self, name: Name, model: Model) -> None:
        """Make a model available here without copying it.

        Ollama's `create` touches each blob it reuses, through links too, so the manifest is
        written directly, and no server may create in a store that holds links.
        """
        assert not self.users
        config = Layer.holding("config", json.dumps(model.config).encode())
        for layer in (config, *model.layers):
            self._link_blob(layer)

        def entry(media_type: str, layer: Layer) -> dict[str, object]:
            return {"mediaType": media_type, "digest": layer.digest, "size": layer.size}

        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": entry(CONFIG_TYPE, config),
            "layers": [entry(LAYER_TYPE + layer.kind, layer) for layer in model.layers],
        }
        write_bytes(self.manifest(name), json.dumps(manifest).encode())

    def blob(self, digest: str) -> Path:
        return self.root / "blobs" / digest.replace(":", "-")

    def manifest(self, name: Name) -> Path:
        return self.root.joinpath("manifests", *astuple(name))

    def _link_blob(self, layer: Layer) -> None:
        blob = self.blob(layer.digest)
        if os.path.lexists(blob):
            return
        if isinstance(layer.content, bytes):
            write_bytes(blob, layer.content)
            return
        blob.parent.mkdir(parents=True, exist_ok=True)
        try:
            blob.symlink_to(layer.content)
        except OSError:  # Windows denies symbolic links to most accounts
            try:
                blob.hardlink_to(layer.content)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise CannotLink(
                    f"No link to {layer.content} can be made in {self.root}: {error.strerror}."
                ) from error
