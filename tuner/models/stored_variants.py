"""The variants for a private server: in a store, to be built, or to be pulled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.quantization import bits, canonical, known_names, without_type
from tuner.core.units import show_bytes
from tuner.core.values import Config
from tuner.models.builder import ModelBuilder
from tuner.models.registry import find_offers
from tuner.models.variants import (
    COMMON_TYPES,
    LINEAGE,
    AtHand,
    chosen_model,
    named_alike,
    weights_gone,
)
from tuner.ollama.model import Layer, Model, Name
from tuner.ollama.store import Store


def difference(model: Model, other: Model) -> str:
    """Why two models are not one model at two precisions, or nothing if they are."""
    ours, theirs = model.header, other.header

    def layers(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in shapes.items() if name.startswith("blk.")}

    if ours.architecture != theirs.architecture or layers(ours.shapes) != layers(theirs.shapes):
        return "it has another architecture or size"
    renamed = any(
        str(ours.metadata[key]).lower() != str(theirs.metadata[key]).lower()
        for key in LINEAGE
        if key in ours.metadata and key in theirs.metadata
    )
    if renamed or ours.fingerprint != theirs.fingerprint:
        return "it is a base model or another fine-tune"
    return "" if ours.fingerprint else "it has no weights that show it to be the same"


class StoredVariants:
    def __init__(
        self, model: Model, store: Store, builder: ModelBuilder, buildable: Sequence[str]
    ) -> None:
        self.model = model
        self.own = model.header.quantization
        self._store = store
        self._builder = builder
        self._buildable = buildable
        self.runners = store.other_runners(model)
        stored = list(_readable(store))
        self._names = [name for name, m in stored if m.weights.digest == model.weights.digest]
        self.others = {str(name): other for name, other in stored if name not in self._names}
        by_model = defaultdict(list)
        for name in self._names:
            by_model[without_type(name.model).lower()].append(name)
        self._at_hand = AtHand(model)
        for name, other in (*stored, *_readable(builder.store)):
            alike = (named_alike(name, ours) for ours in by_model[without_type(name.model).lower()])
            if other.weights.digest != model.weights.digest and any(alike):
                self._consider(other)

    def common(self) -> list[str]:
        return self._at_hand.common(filter(self.can_build, COMMON_TYPES))

    def most_precise_first(self) -> list[tuple[str, Model]]:
        return self._at_hand.most_precise_first()

    def fingerprint(self, choice: str) -> str:
        return self._at_hand.fingerprint(choice)

    def model_for(self, config: Config) -> Model:
        return chosen_model(self, config)

    def offer_pulls(self, kinds: Sequence[str], pull: bool | None) -> None:
        progress = self._builder.progress
        missing = [
            k for k in kinds if bits(k) and k not in self._at_hand.models and not self.can_build(k)
        ]
        if pull is False or not missing or not self._names:
            return
        for offer in find_offers(self.model, self._names[-1], missing):
            what = f"{offer.name} ({show_bytes(offer.size)})"
            if pull or progress.ask(f"Pull {what} into the tuner's cache, to try it?"):
                if why := self._consider(self._builder.pull(offer.name, offer.size, offer.runner)):
                    progress.warn(f"{offer.name} is not used: {why}.")
            else:
                progress.note(f"The registry has {what}. Add --pull to try it.")

    def admit(self, choice: str) -> None:
        if choice in self._at_hand.models or self.can_build(choice):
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
        self._at_hand.models[choice] = self.model.with_weights_of(other)

    def get(self, choice: str) -> Model:
        if choice in self._at_hand.models:
            return self._at_hand.models[choice]
        source = self._at_hand.unquantized()
        if source is None:
            raise weights_gone(choice)
        built = self._builder.built(source, choice) or self._builder.build(source, choice)
        return self.model.with_weights_of(built)

    def _consider(self, other: Model) -> str:
        try:
            why = difference(self.model, other)
        except BadInput as damaged:
            return str(damaged)
        if not why:
            self._at_hand.models.setdefault(
                other.header.quantization, self.model.with_weights_of(other)
            )
        return why

    def can_build(self, kind: str) -> bool:
        """The quantizer finds shards by their names, which blobs don't have."""
        source = self._at_hand.unquantized()
        return kind in self._buildable and bool(source and len(source.of_kind("model")) == 1)


def _readable(store: Store) -> Iterator[tuple[Name, Model]]:
    for name in store.names():
        with suppress(BadInput):
            if (model := store.read(name)).of_kind("model"):
                yield name, model
