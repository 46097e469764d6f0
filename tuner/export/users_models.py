"""The models of the user's running server: reading one back, and creating one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.quantization import canonical
from tuner.export.handover import Handover, copy_name
from tuner.models.modelfile_layers import IN_CONFIG, PARAMETER_TYPES, shown_parameters
from tuner.models.served import chosen_digest
from tuner.ollama.client import LOAD_SECONDS
from tuner.ollama.errors import OllamaError
from tuner.ollama.model import Name, digest_name
from tuner.ollama.remote_client import RemoteClient, entry_for

_FILE_FIELDS = {"FROM": "files", "ADAPTER": "adapters", "DRAFT": "draft_files"}
_BLOB = re.compile(r"^(?:FROM|ADAPTER|DRAFT) .*sha256[-:]([0-9a-f]{64})$", re.MULTILINE)
_WHEN_UNSET = {"template": "{{ .Prompt }}", "system": "", "messages": []}
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Shown:
    """What `/api/show` says of a model."""

    name: str
    answer: dict[str, Any]
    digest: str = ""  # of its manifest, which is all that identifies MLX weights

    @property
    def quantization(self) -> str:
        stated = str(self.answer.get("details", {}).get("quantization_level", ""))
        return canonical(stated) or stated

    def has_files_of(self, handover: Handover) -> bool:
        has = {f"sha256:{digest}" for digest in _BLOB.findall(self.answer.get("modelfile", ""))}
        has = has or {f"sha256:{self.digest}"}
        wanted = {file.digest for file in handover.model_source.files}
        return has >= wanted if handover.host else has == wanted

    def differences(self, handover: Handover) -> list[str]:
        """From the trial, in all but the weights."""
        fields, has = _texts(handover), shown_parameters(self.answer.get("parameters", ""))
        wanted = handover.model_source.parameters | handover.parameters
        found = [
            f"{name} is {has.get(name, 'not set')}, and was timed at {wanted.get(name, 'default')}"
            for name in PARAMETER_TYPES
            if has.get(name, []) != wanted.get(name, [])
        ]
        for field, unset in _WHEN_UNSET.items():
            known = field != "messages" or not handover.host
            text = fields.get(field) or unset
            is_same = (self.answer.get(field) or unset) == text
            if known and not (is_same or (field == "template" and self._holds_template(str(text)))):
                found.append(f"its {field} text is not the one that was timed")
        return found

    def _holds_template(self, text: str) -> bool:
        """Where Ollama prefers the template in the weights, it shows its own only in this field."""
        modelfile = self.answer.get("modelfile", "")
        return any(f"\nTEMPLATE {q}{text}{q}\n" in modelfile for q in ("", '"', '"""'))


class Library(RemoteClient):
    def find(self, name: str) -> str | None:
        """The server's spelling of a name, if it has that model."""
        return entry_for(str(Name.parse(name) or name), self.models()).get("name")

    def read(self, name: str | None) -> Shown | None:
        entries = self.models()
        for row in entries:
            if name and name == digest_name(row["digest"]):
                return Shown(name, self.show(name), row["digest"])
        entry = entry_for(str(Name.parse(name) or name), entries) if name else {}
        if not entry:
            return None
        answer = self.show(entry["name"])
        return Shown(entry["name"], answer, chosen_digest(answer, entry))

    def holder_of(self, handover: Handover) -> Shown | None:
        """The newest model that is this trial, whatever the user called it."""
        for entry in self.models():
            if entry.get("remote_host"):
                continue  # asking about it would go to Ollama's cloud
            try:
                shown = Shown(entry["name"], self.show(entry["name"]))
            except OllamaError:
                continue
            if shown.has_files_of(handover) and not shown.differences(handover):
                return shown
        return None

    def copy(self, source: str, name: str) -> None:
        self._post("/api/copy", json={"source": source, "destination": name})

    def creation(self, handover: Handover) -> dict[str, Any]:
        """Sends the weights that the server lacks, and gives the request that makes the model.

        Its structured fields carry any text exactly, which a Modelfile can't.
        """
        model_source, body = handover.model_source, _texts(handover)
        body["parameters"] = model_source.parameters | handover.parameters
        # Only a parent that is there, as Ollama would pull a missing one.
        parent = self.read(handover.parent)
        if parent and parent.has_files_of(handover):
            inherited = parent.answer.get("license", "")
            body["license"] = [text for text in body["license"] if text not in inherited]
            return body | {"from": parent.name}
        if handover.host:
            raise TunerError(
                f"{self.address} doesn't have {model_source.tag} with the weights that were timed. "
                "Name the study's server with --host, or tune the model again."
            )
        body["parameters"].setdefault("stop", [])  # or Ollama adds some of its own
        for file in model_source.files:
            with self._typed_failures(LOAD_SECONDS):
                there = self._http.head(f"/api/blobs/{file.digest}").is_success
            if not there:
                self._post(
                    f"/api/blobs/{file.digest}", content=self._chunks(handover.weights(file))
                )
            body.setdefault(_FILE_FIELDS[file.keyword], {})[copy_name(file)] = file.digest
        return body

    def make(self, name: str, creation: dict[str, Any]) -> None:
        self._progress.stage(f"Creating {name}")
        self._post("/api/create", json=creation | {"model": name, "stream": False})

    def _chunks(self, path: Path) -> Iterator[bytes]:
        megabytes = max(round(path.stat().st_size / 1e6), 1)
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self._progress.stage("Sending the weights, in MB", file.tell() // 10**6, megabytes)
                yield chunk

    def _post(self, path: str, **content: Any) -> None:
        """Never repeated, as it changes the server."""
        with self._typed_failures(LOAD_SECONDS):
            answer = self._http.post(path, timeout=LOAD_SECONDS, **content)
            if not answer.is_success:
                raise OllamaError(str(answer.json().get("error")))


def _texts(handover: Handover) -> dict[str, Any]:
    """The fields of `/api/create` for a trial's texts."""
    fields: dict[str, Any] = {"license": [], "messages": []}
    for line in handover.model_source.instructions:
        kind = line.keyword.lower()
        if kind == "license":
            fields[kind].append(line.value)
        elif kind == "message":
            fields["messages"].append({"role": line.name, "content": line.value})
        elif kind in ("template", "system", *IN_CONFIG):
            fields[kind] = line.value
    return fields
