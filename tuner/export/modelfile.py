"""The Modelfile, with which `ollama create` and no other flag gives exactly what was timed."""

from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.files import link_or_copy
from tuner.core.progress import Progress
from tuner.export.handover import Handover
from tuner.ollama.instructions import parameter_lines
from tuner.ollama.modelfile import Instruction, write
from tuner.ollama.store import Store
from tuner.study.records import WeightsFile


def modelfile(handover: Handover, folder: Path, progress: Progress, *, relative: bool) -> str:
    """Weights that only the tuner's cache holds are put in `folder`."""
    recipe, tuned = handover.recipe, handover.parameters
    if recipe.tag:
        _warn_if_replaced(handover, recipe.tag, progress)
        instructions = [Instruction("FROM", recipe.tag)]
    else:
        instructions = [
            Instruction(file.keyword, _place(file, handover, folder, relative))
            for file in recipe.files
        ]
        instructions += [
            line
            for line in recipe.instructions
            if line.keyword != "PARAMETER" or line.name not in tuned
        ]
    lines = [f"# {_one_line(line)}" for line in _header(handover)]
    for name, value in tuned.items():
        instructions += parameter_lines(name, value)
    # A licence can run to pages, and would hide what was tuned.
    for instruction in sorted(instructions, key=lambda line: line.keyword == "LICENSE"):
        text, exact = write(instruction)
        if not exact:
            progress.warn(
                f"A Modelfile can't hold this model's {instruction.keyword} exactly: it has "
                "non-printing characters, or a line that ends in three quotes. Check that line."
            )
        lines.append(text)
    return "\n".join(lines) + "\n"


def _header(handover: Handover) -> list[str]:
    record = handover.study.record
    lines = [
        f"{record.model}, tuned in the study {handover.study.name}.",
        handover.claim,
        f"On {record.machine.describe()}, with Ollama {record.ollama_version}.",
    ]
    if handover.variables:
        settings = " ".join(f"{name}={value}" for name, value in handover.variables.items())
        lines.append(f"Needs a server that runs with {settings}")
    return lines


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _place(file: WeightsFile, handover: Handover, folder: Path, relative: bool) -> str:
    source = Path(file.path)
    copy = folder / f"weights-{file.digest.removeprefix('sha256:')[:12]}.gguf"
    places = [source, Path(handover.study.out) / copy.name, copy]
    found = next((p for p in places if p.is_file() and p.stat().st_size == file.size), None)
    if found is None:
        raise TunerError(
            f"The weights of this trial are gone from {source}. Run the study's command again "
            "to build them, or pull the model again."
        )
    if not file.cached and found == source:
        return str(source)
    if not (copy.is_file() and copy.stat().st_size == file.size):
        link_or_copy(found, copy)
    return f"./{copy.name}" if relative else str(copy.absolute())


def _warn_if_replaced(handover: Handover, tag: str, progress: Progress) -> None:
    try:
        model = Store(Path(handover.study.record.store)).find(tag)
    except TunerError:
        return
    if model and model.digest != handover.recipe.digest:
        progress.warn(f"{tag} has changed since the study. Tune it again for figures that hold.")
