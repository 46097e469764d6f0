"""The models of the user's running server: reading one back, and creating one."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.export.handover import Handover, copy_name
from tuner.export.shown import IDLE, Shown, require_creatable, texts_of
from tuner.models.served import chosen_digest
from tuner.ollama.capabilities import declares_capabilities
from tuner.ollama.client import LOAD_SECONDS
from tuner.ollama.errors import OllamaError
from tuner.ollama.model import Name, digest_name
from tuner.ollama.remote_client import RemoteClient, entry_for

UNTUNED = "untuned"  # ends the tag under which the model that was tuned is kept
_FILE_FIELDS = {"FROM": "files", "ADAPTER": "adapters", "DRAFT": "draft_files"}
_CHUNK_BYTES = 2**22


class Library(RemoteClient):
    def find(self, name: str) -> str | None:
        """The server's spelling of a name, if it has that model."""
        return entry_for(str(Name.parse(name) or name), self.models()).get("name")

    def read(self, name: str | None) -> Shown | None:
        if not name:
            return None
        if name == digest_name(digest := name.removeprefix("sha256-")):
            # The listing has only the runner that Ollama chooses, so it can't tell of this one.
            with suppress(OllamaError):
                return Shown.served(name, self.show(name), digest)
        entry = entry_for(str(Name.parse(name) or name), self.models())
        if not entry:
            return None
        answer = self.show(entry["name"])
        return Shown.served(entry["name"], answer, chosen_digest(answer, entry))

    def meanings(self, name: str) -> list[Shown]:
        """The model that a name means, and then those that it holds for other runners."""
        if not (chosen := self.read(name)):
            return []
        others = [c for c in chosen.answer.get("manifests") or [] if not c.get("selected")]
        return [chosen, *filter(None, (self.read(digest_name(c["digest"])) for c in others))]

    def copies_of(self, name: str) -> list[str]:
        """The names under which `apply` has kept it."""
        start = f"{Name.parse(name)}-{UNTUNED}".lower()
        return [row["name"] for row in self.models() if row["name"].lower().startswith(start)]

    def holder_of(self, handover: Handover) -> Shown | None:
        """The newest model that is this trial, whatever the user called it."""
        for entry in self.models():
            if entry.get("remote_host"):
                continue  # asking about it would go to Ollama's cloud
            try:
                shown = Shown.served(entry["name"], self.show(entry["name"]), entry["digest"])
            except OllamaError:
                continue
            if shown.has_files_of(handover) and not shown.differences(handover):
                return shown
        return None

    def copy(self, source: str, name: str) -> None:
        self._send("POST", "/api/copy", json={"source": source, "destination": name})

    def remove(self, name: str) -> None:
        self._send("DELETE", "/api/delete", json={"model": name})

    def creation(self, handover: Handover) -> dict[str, Any]:
        """Sends the weights that the server lacks, and gives the request that makes the model.

        Its structured fields carry any text exactly, which a Modelfile can't.
        """
        source, version = handover.model_source, self.version()
        body, parameters = texts_of(source), source.parameters | handover.parameters
        if parent := self._parent_for(handover):
            # A release may refuse what it still lets a model inherit.
            parameters = {k: v for k, v in parameters.items() if parent.parameters.get(k) != v}
            for field in ("license", "capabilities"):
                body[field] = [x for x in body[field] if x not in (parent.answer.get(field) or ())]
            body["from"] = parent.name
        elif handover.host:
            raise TunerError(
                f"{self.address} doesn't have {source.tag or handover.study.record.model} as it "
                "was timed. Name the study's server with --host, or tune the model again."
            )
        else:
            parameters = {k: v for k, v in parameters.items() if (k, v) not in IDLE.items()}
            parameters.setdefault("stop", [])  # or Ollama adds some of its own
        files = [] if parent else source.files
        require_creatable(version, [*parameters, *(file.keyword for file in files)])
        if body["capabilities"] and not declares_capabilities(version):
            body["info"] = {"capabilities": body.pop("capabilities")}
        for file in files:
            with self._typed_failures(LOAD_SECONDS):
                there = self._http.head(f"/api/blobs/{file.digest}").is_success
            if not there:
                content = self._chunks(handover.weights(file))
                self._send("POST", f"/api/blobs/{file.digest}", content=content)
            body.setdefault(_FILE_FIELDS[file.keyword], {})[copy_name(file, source)] = file.digest
        return body | {"parameters": parameters}

    def _parent_for(self, handover: Handover) -> Shown | None:
        """Only one that is there, as Ollama would pull a missing one."""
        names = [handover.parent, *self.copies_of(handover.parent)] if handover.parent else []
        found = (shown for name in names for shown in self.meanings(name))
        return next((shown for shown in found if shown.can_hand_down(handover)), None)

    def make(self, name: str, creation: dict[str, Any]) -> None:
        self._progress.stage(f"Creating {name}")
        self._send("POST", "/api/create", json=creation | {"model": name, "stream": False})

    def _chunks(self, path: Path) -> Iterator[bytes]:
        megabytes = max(round(path.stat().st_size / 1e6), 1)
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._progress.stage("Sending the weights, in MB", file.tell() // 10**6, megabytes)
                yield chunk

    def _send(self, method: str, path: str, **content: Any) -> None:
        """Never repeated, as it changes the server."""
        with self._typed_failures(LOAD_SECONDS):
            answer = self._http.request(method, path, timeout=LOAD_SECONDS, **content)
            if not answer.is_success:
                raise OllamaError(str(answer.json().get("error")))
