"""The user's models, as their Ollama understands the names.

Which manifest a name means depends on the release, the store's layout and the machine. So the
private server is shown a likeness of the store, and asked.
"""

import hashlib
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, NoPrivateServer, UnknownModel
from tuner.ollama.client import LOAD_SECONDS
from tuner.ollama.errors import OllamaError
from tuner.ollama.model import Model, Name, digest_name
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store
from tuner.system.files import discard


class Catalog(Store):
    def __init__(self, root: Path, server: ServerProcess) -> None:
        """The server must be running, on a store of its own that is still empty."""
        super().__init__(root, users=True)
        self._version = server.version
        self._paths: dict[str, Path] = {}  # of the manifests, by digest
        self._lists = ""  # the text of those that list a model for each runner
        self._digests: dict[Name, str] = {}
        self._others: dict[Name, dict[str, str]] = {}  # digests, by runner
        self._obstacle: NoPrivateServer | None = None
        likeness = Store(server.store)
        try:
            self._copy_to(likeness)
            with server.at_work():
                self._ask(server)
        except NoPrivateServer as obstacle:
            self._obstacle = obstacle  # it matters only if a stored model is wanted
        except OllamaError as failure:
            why = f"A private Ollama can't list the models in {root}: {failure}."
            self._obstacle = NoPrivateServer(why, "Check the store with `ollama list`.")
        finally:
            for path in (*likeness.manifest_files(), *likeness.root.glob("blobs/*")):
                discard(path)

    def names(self) -> list[Name]:
        return list(self._digests)

    def read(self, name: Name) -> Model:
        if model := self._by_digest(self._digests[name], name):
            return model
        with suppress(BadInput):
            if len(meanings := self.meanings(name)) == 1:
                return meanings[0]
        raise UnknownModel(
            f"Ollama {self._version} keeps {name} in a way that the tuner doesn't know.",
            "Pull it again.",
        )

    def other_runners(self, model: Model) -> dict[str, Model]:
        found, name = {}, Name.parse(model.tag or "")
        for runner, digest in self._others.get(name, {}).items() if name else ():
            if name and (other := self._by_digest(digest, name)) and other.of_kind("model"):
                found[runner] = replace(other, tag=digest_name(digest))
        return found

    def require_listed(self, text: str | None) -> None:
        if self._obstacle:
            raise self._obstacle
        if text and (name := Store(self.root).name_for(text)):
            self.meanings(name)
            raise UnknownModel(
                f"{name} is in {self.root}, but Ollama {self._version} doesn't list it.",
                "If a newer Ollama made it, name that with --ollama. Otherwise pull it again.",
            )

    def _by_digest(self, digest: str, name: Name) -> Model | None:
        digest = digest.removeprefix("sha256:")
        path = self._paths.get(digest) or self.blob(f"sha256:{digest}")
        return self.model_in(path, name) if path.is_file() else None

    def _copy_to(self, likeness: Store) -> None:
        """Manifests are copied, and each blob linked alone: Ollama writes through links."""
        for path in self.manifest_files():
            copy = likeness.root / path.relative_to(self.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            with suppress(PermissionError, FileNotFoundError):  # Ollama passes over these too
                data = path.read_bytes()
                self._paths[hashlib.sha256(data).hexdigest()] = path
                self._lists += data.decode(errors="replace") if b'"manifests"' in data else ""
                shutil.copy2(path, copy)
        for blob in self.blobs_in_use():
            if blob.exists():
                likeness.link_blob(blob.name, blob)

    def _ask(self, server: ServerProcess) -> None:
        for row in server.client.models(LOAD_SECONDS):
            if (name := Name.parse(row["name"])) and name not in self._digests:
                self._digests[name] = row["digest"]
        for name, digest in self._digests.items():
            if digest in self._lists:  # only /api/show tells of a list's other children
                with suppress(OllamaError):
                    self._note_runners(name, server.client.show(str(name)).get("manifests") or [])

    def _note_runners(self, name: Name, children: list[dict[str, Any]]) -> None:
        for child in children:
            others = self._others.setdefault(name, {})
            if child.get("selected"):
                self._digests[name] = child["digest"]
            else:
                others[child["runner"]] = child["digest"]
