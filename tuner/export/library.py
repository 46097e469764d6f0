"""The models of the user's running server: reading one back, and creating one."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.export.handover import Handover, copy_name
from tuner.ollama.client import LOAD_SECONDS
from tuner.ollama.instructions import IN_CONFIG
from tuner.ollama.model import Name

_FILE_FIELDS = {"FROM": "files", "ADAPTER": "adapters", "DRAFT": "draft_files"}
_BLOB = re.compile(r"^(?:FROM|ADAPTER|DRAFT) .*sha256[-:]([0-9a-f]{64})$", re.MULTILINE)
_NO_TEMPLATE = "{{ .Prompt }}"
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class Shown:
    """What `/api/show` says of a model."""

    name: str
    answer: dict[str, Any]

    @property
    def quantization(self) -> str:
        return str(self.answer.get("details", {}).get("quantization_level", "")).lower()

    @property
    def parameters(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for line in self.answer.get("parameters", "").split("\n"):
            name, _, text = line.partition(" ")
            with suppress(ValueError, SyntaxError):  # Go prints values much as Python does
                value = ast.literal_eval(re.sub("^true$|^false$", _capital, text.strip()))
                found[name] = [*found.get(name, []), value] if name == "stop" else value
        return found

    def has_files_of(self, handover: Handover) -> bool:
        digests = {f"sha256:{digest}" for digest in _BLOB.findall(self.answer.get("modelfile", ""))}
        return digests == {file.digest for file in handover.recipe.files}

    def differences(self, handover: Handover) -> list[str]:
        """From the trial, in all but the weights."""
        wanted, has = _texts(handover), self.parameters
        found = [
            f"{name} is {has.get(name, 'not set')}, not {wanted['parameters'].get(name, 'unset')}"
            for name in sorted(has | wanted["parameters"])
            if has.get(name, []) != wanted["parameters"].get(name, [])
        ]
        for field, empty in (("template", _NO_TEMPLATE), ("system", ""), ("messages", [])):
            if (self.answer.get(field) or empty) != (wanted.get(field) or empty):
                found.append(f"the {field} text differs")
        return found


class Library:
    """A context manager."""

    def __init__(self, url: httpx.URL) -> None:
        self.address = str(url.copy_with(username=None, password=None)).rstrip("/")
        timeout = httpx.Timeout(LOAD_SECONDS, connect=10)
        self._http = httpx.Client(base_url=url, timeout=timeout, trust_env=False)

    def __enter__(self) -> "Library":
        return self

    def __exit__(self, *error: object) -> None:
        self._http.close()

    def names(self) -> list[str]:
        """Newest first."""
        with self._explained():
            models = self._http.get("/api/tags", timeout=60).raise_for_status().json()["models"]
            return [model["name"] for model in models or []]

    def find(self, name: str) -> str | None:
        """The server's spelling of a name. Like Ollama, this ignores letter case."""
        wanted = str(Name.parse(name)).lower()
        return next((n for n in self.names() if str(Name.parse(n)).lower() == wanted), None)

    def show(self, name: str) -> Shown:
        with self._explained():
            answer = self._http.post("/api/show", json={"model": name}).raise_for_status()
            return Shown(name, answer.json())

    def copy(self, source: str, name: str) -> None:
        with self._explained():
            body = {"source": source, "destination": name}
            self._http.post("/api/copy", json=body).raise_for_status()

    def create(self, name: str, handover: Handover, progress: Progress) -> None:
        """Through structured fields, which carry any text exactly."""
        body = {"model": name, **_texts(handover)}
        if parent := self._parent(handover):
            inherited = parent.answer.get("license", "")
            body["license"] = [text for text in body["license"] if text not in inherited]
            body["from"] = parent.name
        else:
            body["parameters"].setdefault("stop", [])  # or Ollama adds some of its own
            for file in handover.recipe.files:
                if not self._has_blob(file.digest):
                    self._upload(handover.weights(file), file.digest, progress)
                body.setdefault(_FILE_FIELDS[file.keyword], {})[copy_name(file)] = file.digest
        progress.stage(f"Creating {name}")
        with self._explained():
            answer = self._http.post("/api/create", json=body).raise_for_status()
            last = json.loads(answer.text.strip().rpartition("\n")[2])
        if last.get("status") != "success":
            raise TunerError(f"Ollama didn't create {name}: {last.get('error', 'it broke off')}")

    def _parent(self, handover: Handover) -> Shown | None:
        """Only a model that is there with the same weights: Ollama would pull a missing one."""
        recipe = handover.recipe
        tag = recipe.tag or (recipe.modelfile and recipe.modelfile.parent)
        name = self.find(tag) if tag else None
        shown = self.show(name) if name else None
        return shown if shown and shown.has_files_of(handover) else None

    def _has_blob(self, digest: str) -> bool:
        with self._explained():
            return self._http.head(f"/api/blobs/{digest}").is_success

    def _upload(self, path: Path, digest: str, progress: Progress) -> None:
        megabytes = max(round(path.stat().st_size / 1e6), 1)

        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    progress.stage("Sending the weights, in MB", file.tell() // 10**6, megabytes)
                    yield chunk

        with self._explained():
            self._http.post(f"/api/blobs/{digest}", content=chunks()).raise_for_status()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPStatusError as error:
            words = error.response.reason_phrase
            with suppress(ValueError, KeyError, TypeError):
                words = error.response.json()["error"]
            kind = BadInput if error.response.status_code == 400 else TunerError
            raise kind(
                f"The server at {self.address} answered {error.response.status_code}: {words}. "
                "Its log may say more."
            ) from error
        except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
            raise TunerError(
                f"No Ollama answers at {self.address} ({error}). Start it with `ollama serve`, "
                "or name it with --host or OLLAMA_HOST."
            ) from error


def _capital(match: re.Match[str]) -> str:
    return match[0].capitalize()


def _texts(handover: Handover) -> dict[str, Any]:
    """The fields of `/api/create` for all of a trial's model but its files."""
    fields: dict[str, Any] = {"license": [], "messages": []}
    for line in handover.recipe.instructions:
        kind = line.keyword.lower()
        if kind == "license":
            fields[kind].append(line.value)
        elif kind == "message":
            fields["messages"].append({"role": line.name, "content": line.value})
        elif kind in ("template", "system", *IN_CONFIG):
            fields[kind] = line.value
    return fields | {"parameters": handover.recipe.parameters | handover.parameters}
