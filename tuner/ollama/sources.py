"""From whatever `--model` names, or from nothing, to a model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.files import read_text
from tuner.ollama import gguf, modelfile
from tuner.ollama.installation import loaded_models
from tuner.ollama.instructions import apply_instructions
from tuner.ollama.model import Layer, Model
from tuner.ollama.starter import starter_model
from tuner.ollama.store import Store
from tuner.ollama.workshop import Workshop

_FILE_KEYWORDS = ("FROM", "ADAPTER", "DRAFT")


def resolve_model(source: str | Path | None, store: Store, workshop: Workshop) -> Model:
    model = _default(store, workshop) if source is None else _named(str(source), store, workshop)
    if not model.header.generates_text:
        raise BadInput(f"{model.label} doesn't generate text. Name one that does with --model.")
    return model


def _named(source: str, store: Store, workshop: Workshop) -> Model:
    path = Path(source).expanduser()
    stored = store.find(source)
    if stored or not source or not path.exists():
        return stored or _unknown(source, store)
    if path.is_dir() and (path / "Modelfile").is_file() and not (path / "config.json").exists():
        path /= "Modelfile"
    if path.is_file() and not gguf.is_gguf(path) and path.suffix != ".gguf":
        return _from_modelfile(path, store, workshop)
    return replace(_imported([("FROM", path.absolute())], workshop), label=source)


def _default(store: Store, workshop: Workshop) -> Model:
    for model, why in _candidates(store):
        workshop.progress.note(f"Tuning {model.label}, {why}. Name another with --model.")
        return model
    workshop.progress.note("Ollama has no text model here, so this tunes a small one.")
    model = starter_model(workshop)
    return replace(model, label=model.label.removeprefix("starter/"))


def _candidates(store: Store) -> Iterator[tuple[Model, str]]:
    loaded = loaded_models()
    for name in sorted(store.names(), key=lambda name: str(name) not in loaded):
        try:
            model = store.read(name)
            if model.header.generates_text:
                is_loaded = str(name) in loaded
                yield model, "which your server has loaded" if is_loaded else "your newest model"
        except BadInput:
            continue


def _unknown(source: str, store: Store) -> Model:
    names = [str(name) for name in store.names()]
    have = f"It has {', '.join(names[:8])}{', …' * (len(names) > 8)}." if names else "It is empty."
    raise BadInput(
        f"{source} is neither a file nor a model in {store.root}.{did_you_mean(source, names)} "
        f"{have} Get it with `ollama pull`, or set OLLAMA_MODELS if your store is elsewhere."
    )


def _imported(files: list[tuple[str, Path]], workshop: Workshop) -> Model:
    for keyword, path in files:
        if path.is_file():
            gguf.read_header(path)
        elif keyword == "FROM" and not (path / "config.json").is_file():
            raise BadInput(f"{path} has no config.json. Name a folder of safetensors weights.")
    return workshop.imported(files)


def _from_modelfile(path: Path, store: Store, workshop: Workshop) -> Model:
    located = modelfile.parse(read_text(path, "Modelfile"), str(path))
    parent, files = None, []
    for item in located:
        keyword, value = item.instruction.keyword, item.instruction.value
        if keyword not in _FILE_KEYWORDS:
            continue
        file = path.parent / Path(value).expanduser()
        if value and file.exists():
            files.append((keyword, file.absolute()))
        elif keyword != "FROM" or not (parent := store.find(value)):
            raise BadInput(
                f"{path}, line {item.line}: {value!r} is neither a file nor a model in "
                f"{store.root}. Correct the path, or get the model with `ollama pull`."
            )
    base = _attach(parent, files, path) if parent else _imported(files, workshop)
    return apply_instructions(base, located, str(path), workshop.progress)


def _attach(parent: Model, files: list[tuple[str, Path]], source: Path) -> Model:
    if any(keyword != "ADAPTER" or not file.is_file() for keyword, file in files):
        raise BadInput(
            f"{source} adds files to {parent.label} that Ollama must convert first. "
            f"Run `ollama create NAME -f {source}`, then `tune --model NAME`."
        )
    adapter = [Layer.of_file("adapter", file) for _, file in files[-1:]]  # the last one wins
    return replace(parent, layers=parent.layers + adapter)
