"""The same model at other precisions: at hand, to be built, or to be pulled."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.config import Config
from tuner.core.errors import BadInput, TunerError, did_you_mean
from tuner.core.progress import Progress
from tuner.core.quantization import bits, canonical, known_names, type_in, without_type
from tuner.core.units import show_bytes
from tuner.ollama.model import Layer, Model, Name
from tuner.ollama.registry import find_offers
from tuner.ollama.remote import RemoteClient, entry_for
from tuner.ollama.served import ServedModel, read_served
from tuner.ollama.store import Store
from tuner.ollama.workshop import Workshop

COMMON_TYPES = ("q8_0", "q4_K_M")
_LINEAGE = ("general.basename", "general.finetune", "general.size_label")


def difference(model: Model, other: Model) -> str:
    """Why two models are not one model at two precisions, or nothing if they are."""
    ours, theirs = model.header, other.header

    def layers(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in shapes.items() if name.startswith("blk.")}

    if ours.architecture != theirs.architecture or layers(ours.shapes) != layers(theirs.shapes):
        return "it has another architecture or size"
    renamed = any(
        str(ours.metadata[key]).lower() != str(theirs.metadata[key]).lower()
        for key in _LINEAGE
        if key in ours.metadata and key in theirs.metadata
    )
    if renamed or ours.fingerprint != theirs.fingerprint:
        return "it is a base model or another fine-tune"
    return "" if ours.fingerprint else "it has no weights that show it to be the same"


def named_alike(one: Name, other: Name) -> bool:
    """A merged adapter leaves the fingerprint as it was, so the names must agree too."""

    def words(name: Name) -> set[str]:
        return set(re.split(r"[-_]", without_type(name.tag).lower())) - {"", "latest"}

    same_model = without_type(one.model).lower() == without_type(other.model).lower()
    return same_model and (words(one) <= words(other) or words(other) <= words(one))


class Variants:
    """Keyed by what the `quantization` knob calls them: a type, a tag or a file."""

    runners: Mapping[str, Model]  # what the name means to those that Ollama doesn't choose

    def __init__(
        self, model: Model, store: Store, workshop: Workshop, buildable: Sequence[str]
    ) -> None:
        self.model, self.own = model, model.header.quantization
        self._store, self._workshop, self._buildable = store, workshop, buildable
        self.runners = store.other_runners(model)
        stored = list(_readable(store))
        self._names = [name for name, m in stored if m.weights.digest == model.weights.digest]
        by_model = defaultdict(list)
        for name in self._names:
            by_model[without_type(name.model).lower()].append(name)
        self._at_hand = {self.own: model}
        for name, other in (*stored, *_readable(workshop.store)):
            alike = (named_alike(name, ours) for ours in by_model[without_type(name.model).lower()])
            if other.weights.digest != model.weights.digest and any(alike):
                self._consider(other)

    def common(self) -> list[str]:
        """What `auto` tries. More precision than the user has is rarely faster, bar q8_0."""
        ceiling = max(bits(self.own), bits("q8_0"))
        kinds = {*self._at_hand, *(kind for kind in COMMON_TYPES if self._can_build(kind))}
        return sorted((k for k in kinds if 0 < bits(k) <= ceiling), key=lambda k: (-bits(k), k))

    def most_precise_first(self) -> list[tuple[str, Model]]:
        """The user's own weights, after those at hand that are more precise."""
        better = [pair for pair in self._at_hand.items() if self.bits(pair[0]) > bits(self.own)]
        return [*sorted(better, key=lambda pair: -self.bits(pair[0])), (self.own, self.model)]

    def bits(self, choice: str) -> float:
        return bits(choice) or bits(self._at_hand[choice].header.quantization)

    def fingerprint(self, choice: str) -> str:
        """What the weights are or would be made from, whether or not they are built yet."""
        return (self._at_hand.get(choice) or self._source() or self.model).weights.digest

    def offer_pulls(self, kinds: Sequence[str], pull: bool | None) -> None:
        progress = self._workshop.progress
        missing = [
            k for k in kinds if bits(k) and k not in self._at_hand and not self._can_build(k)
        ]
        if pull is False or not missing or not self._names:
            return
        for offer in find_offers(self.model, self._names[-1], missing):
            what = f"{offer.name} ({show_bytes(offer.size)})"
            if pull or progress.ask(f"Pull {what} into the tuner's cache, to try it?"):
                if why := self._consider(self._workshop.pull(offer.name, offer.size)):
                    progress.warn(f"{offer.name} is not used: {why}.")
            else:
                progress.note(f"The registry has {what}. Add --pull to try it.")

    def admit(self, choice: str) -> None:
        """Check a choice that a search space names, without building anything."""
        if choice in self._at_hand or self._can_build(choice):
            return
        if canonical(choice):
            buildable = f"Ollama builds {', '.join(self._buildable)}, from F16 weights"
            raise BadInput(
                f"No {choice} variant of {self.model.label} is at hand ({buildable}). "
                "Add --pull, name a tag or GGUF file in its place, or take it out of the space."
            )
        if Path(choice).is_file():
            other = Model(choice, {}, [Layer.of_file("model", Path(choice))])
        elif not (found := self._store.find(choice)):
            raise BadInput(
                f"The quantization {choice} is no type, no GGUF file and no model in "
                f"{self._store.root}.{did_you_mean(choice, known_names())}"
            )
        else:
            other = found
        if why := difference(self.model, other):
            raise BadInput(
                f"{choice} is no variant of {self.model.label}: {why}. Take it out of the space."
            )
        self._at_hand[choice] = self.model.with_weights_of(other)

    def model_for(self, config: Config) -> Model:
        runner = config.get("runner")
        if runner and runner not in self.runners:
            raise TunerError(f"The model for the runner {runner} is gone. Pull it again.")
        return self.runners[str(runner)] if runner else self.get(str(config["quantization"]))

    def get(self, choice: str) -> Model:
        if choice in self._at_hand:
            return self._at_hand[choice]
        source = self._source()
        if source is None:
            raise TunerError(f"The {choice} weights are gone. Pull or create them again.")
        built = self._workshop.built(source, choice) or self._workshop.build(source, choice)
        return self.model.with_weights_of(built)

    def _consider(self, other: Model) -> str:
        try:
            why = difference(self.model, other)
        except BadInput as damaged:
            return str(damaged)
        if not why:
            self._at_hand.setdefault(other.header.quantization, self.model.with_weights_of(other))
        return why

    def _source(self) -> Model | None:
        return next((self._at_hand[k] for k in ("f16", "bf16", "f32") if k in self._at_hand), None)

    def _can_build(self, kind: str) -> bool:
        return kind in self._buildable and self._source() is not None


def _readable(store: Store) -> Iterator[tuple[Name, Model]]:
    for name in store.names():
        with suppress(BadInput):
            if (model := store.read(name)).of_kind("model"):
                yield name, model


class ServedVariants(Variants):
    """Only those that a running server already has. Their weights can't be compared."""

    def __init__(self, model: ServedModel, client: RemoteClient, progress: Progress) -> None:
        self.model, self.own = model, model.header.quantization
        self._at_hand, self._buildable = {self.own: model}, ()
        self._client, self._entries = client, client.models()
        self.runners = {}
        for runner in model.other_runners:
            with suppress(BadInput):  # a list may name one that was never pulled
                entry = entry_for(model.label, self._entries)
                self.runners[runner] = read_served(client, entry, runner)
        ours, ceiling = Name.parse(model.label), max(bits(self.own), bits("q8_0"))
        for entry in self._entries:
            name, kind = Name.parse(entry["name"]), _served_type(entry)
            alike = ours and name and name != ours and named_alike(name, ours)
            # Larger weights could crowd other people's models out, so they must be asked for.
            wanted = alike and kind not in self._at_hand and 0 < bits(kind) <= ceiling
            if wanted and (why := self._take(kind, entry)):
                progress.note(f"{entry['name']} is not tried: {why}.")

    def offer_pulls(self, kinds: Sequence[str], pull: bool | None) -> None:
        """Nothing is created there."""

    def admit(self, choice: str) -> None:
        ours = Name.parse(self.model.label)
        entries = [entry_for(choice, self._entries)] + [
            entry
            for entry in self._entries
            if _served_type(entry) == choice
            and (name := Name.parse(entry["name"]))
            and ours
            and named_alike(name, ours)
        ]
        why = "the server doesn't have it, and the tuner creates nothing there"
        for entry in filter(None, entries):
            why = "" if choice in self._at_hand else self._take(choice, entry)
        if choice not in self._at_hand:
            raise BadInput(
                f"{choice} is no variant of {self.model.label}: {why}. Take it out of the space."
            )

    def _take(self, choice: str, entry: Mapping[str, Any]) -> str:
        try:
            other = read_served(self._client, entry)
        except BadInput as damaged:
            return str(damaged)

        def figures(model: Model) -> list[object]:
            metadata = model.header.metadata
            shape = {k: v for k, v in metadata.items() if k.startswith(model.header.architecture)}
            return [shape, *(str(metadata.get(key)).lower() for key in _LINEAGE)]

        def wording(model: Model) -> list[object]:
            return [model.layers[1:], model.config, model.parameters]

        if figures(other) != figures(self.model):
            return "it has another architecture, size or fine-tune"
        if wording(other) != wording(self.model):
            return "it has another template, system text or parameters"
        self._at_hand[choice] = other
        return ""


def _served_type(entry: Mapping[str, Any]) -> str:
    stated = (entry.get("details") or {}).get("quantization_level")
    return (canonical(stated) if stated else type_in(entry["name"])) or ""
