"""One of the user's models as it is now, and how it compares with a trial."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.quantization import canonical
from tuner.export.handover import Handover
from tuner.export.model_source import model_source_of
from tuner.models.modelfile_layers import IN_CONFIG, PARAMETER_TYPES, shown_parameters
from tuner.ollama.capabilities import refused_by_create
from tuner.ollama.model import Model
from tuner.ollama.modelfile import Instruction
from tuner.study.records import ModelSource

# A Modelfile can't say that there are no stop strings. This one, which no answer holds, keeps
# `ollama create` from adding those that it derives from the weights.
NO_STOP = "\N{SYMBOL FOR NULL}no-stop-strings"
IDLE: dict[str, Any] = {"typical_p": 1, "stop": [NO_STOP]}  # these mean the same as no value
_BLOB = re.compile(r"^(?:FROM|ADAPTER|DRAFT) .*sha256[-:]([0-9a-f]{64})$", re.MULTILINE)
_WHEN_UNSET = {"template": "{{ .Prompt }}", "system": "", "messages": []}


@dataclass(frozen=True)
class Shown:
    name: str
    digest: str  # as a study knows it: of its manifest on a server, and of its layers in a store
    files: set[str]
    quantization: str
    parameters: dict[str, Any]
    texts: dict[str, Any]
    answer: dict[str, Any] = field(default_factory=dict)  # of `/api/show`

    @classmethod
    def served(cls, name: str, answer: dict[str, Any], digest: str) -> "Shown":
        # The manifest's digest is all that identifies MLX weights.
        blobs = _BLOB.findall(answer.get("modelfile", "")) or [digest]
        stated = str(answer.get("details", {}).get("quantization_level", ""))
        return cls(
            name,
            digest,
            {f"sha256:{blob}" for blob in blobs},
            canonical(stated) or stated,
            shown_parameters(answer.get("parameters", "")),
            {kind: answer.get(kind) for kind in _WHEN_UNSET},
            answer,
        )

    @classmethod
    def stored(cls, model: Model) -> "Shown":
        source, stated = model_source_of(model), str(model.config.get("file_type", ""))
        return cls(
            model.label,
            model.digest,
            {file.digest for file in source.files},
            canonical(stated) or stated,
            source.parameters,
            dict.fromkeys(("renderer", "parser")) | texts_of(source),
        )

    def has_files_of(self, handover: Handover) -> bool:
        files = handover.model_source.files
        # Of a model that is stored in shards, a server may show only one.
        shards = {file.digest for file in files if file.shard}
        has = self.files | shards if self.files & shards else self.files
        wanted = {file.digest for file in files}
        return has >= wanted if handover.host else has == wanted

    def is_untuned(self, handover: Handover) -> bool:
        """Whether it is the trial's model, as that was before any parameter was tuned."""
        is_same = _set(self.parameters) == _set(handover.model_source.parameters)
        return is_same and self.has_files_of(handover) and not self._other_texts(handover)

    def can_hand_down(self, handover: Handover) -> bool:
        """Whether the trial can be built on it. A child overrides, but can't unset."""
        wanted, texts = _parameters(handover), texts_of(handover.model_source)
        return (
            self.has_files_of(handover)
            and _set(self.parameters).keys() <= wanted.keys()
            and all(texts.get(kind) for kind in self._other_texts(handover))
        )

    def differences(self, handover: Handover) -> list[str]:
        """From the trial, in all but the weights."""
        has, wanted = _set(self.parameters), _parameters(handover)
        found = [
            f"{name} is {has.get(name, 'not set')}, and was timed at {wanted.get(name, 'default')}"
            for name in PARAMETER_TYPES
            if has.get(name) != wanted.get(name)
        ]
        others = self._other_texts(handover)
        return found + [f"its {kind} text is not the one that was timed" for kind in others]

    def _other_texts(self, handover: Handover) -> list[str]:
        timed, found = texts_of(handover.model_source), []
        unused = ["messages"] if handover.host else []  # such a study didn't note them
        unused += ["template"] if timed.get("renderer") else []
        for kind in (*_WHEN_UNSET, "renderer", "parser"):
            if kind in unused or kind not in self.texts:
                continue
            unset = _WHEN_UNSET.get(kind)
            text = timed.get(kind) or unset
            is_same = (self.texts[kind] or unset) == text
            if not (is_same or (kind == "template" and self._holds_template(str(text)))):
                found.append(kind)
        return found

    def _holds_template(self, text: str) -> bool:
        """Where Ollama prefers the template in the weights, it shows its own only in this field."""
        modelfile = self.answer.get("modelfile", "")
        return any(f"\nTEMPLATE {q}{text}{q}\n" in modelfile for q in ("", '"', '"""'))


def texts_of(source: ModelSource) -> dict[str, Any]:
    """The fields of `/api/create` for a model's texts."""
    fields: dict[str, Any] = {"license": [], "messages": [], "capabilities": []}
    for line in source.instructions:
        kind = line.keyword.lower()
        if kind == "license":
            fields[kind].append(line.value)
        elif kind == "capability":
            fields["capabilities"].append(line.value)
        elif kind == "message":
            fields["messages"].append({"role": line.name, "content": line.value})
        elif kind in ("template", "system", *IN_CONFIG):
            fields[kind] = line.value
    return fields


def is_idle(line: Instruction) -> bool:
    """Whether the model is the same without this line, which some release refuses."""
    if line.name == "typical_p":
        return bool(float(line.value) == IDLE[line.name])
    return line == Instruction("CAPABILITY", "completion")


def require_creatable(version: str, names: Iterable[str]) -> None:
    """`names` are the parameters and keywords that a new model would be given."""
    if refused := sorted(refused_by_create(version).intersection(names)):
        raise TunerError(
            f"Ollama {version} creates no model with {' or '.join(refused)}, and this trial would "
            "answer otherwise without. Choose a --trial with the weights of your stored model, "
            "which hands that down, or take it out of your model and tune again."
        )


def _parameters(handover: Handover) -> dict[str, Any]:
    return _set(handover.model_source.parameters | handover.parameters)


def _set(parameters: dict[str, Any]) -> dict[str, Any]:
    known = {name: value for name, value in parameters.items() if name in PARAMETER_TYPES}
    return {name: value for name, value in known.items() if value not in ([], IDLE.get(name))}
