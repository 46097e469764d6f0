"""The Modelfile, with which `ollama create` and no other flag gives exactly what was timed."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.export.handover import Handover, comments, copy_name
from tuner.models.modelfile_layers import PARAMETER_TYPES, parameter_lines, tidied
from tuner.models.resolve import beside, stamp
from tuner.ollama.modelfile import FILE_KEYWORDS, Instruction, parse, write
from tuner.ollama.store import Store
from tuner.study.records import UsersModelfile
from tuner.system.files import link_or_copy

# By which the header of an earlier export is known, when that is tuned again.
_MARK = "# tune:"
_EXACT = "`tune apply` creates the model exactly."


def modelfile(handover: Handover, folder: Path, progress: Progress, *, relative: bool) -> str:
    """Weights that only the tuner's cache holds are put in `folder`."""
    writer = _Writer(handover, folder, progress, relative)
    header = comments(_header(handover), _MARK)
    if not (own := handover.model_source.modelfile):
        return header + writer.anew()
    newline = "\r\n" if "\r\n" in own.text else "\n"
    return header.replace("\n", newline) + writer.edited(own, newline)


def _header(handover: Handover) -> list[str]:
    lines, name = handover.header + handover.server_needs, handover.model_name
    return [*lines, f"Install: ollama create {name} -f Modelfile    Undo: ollama rm {name}"]


class _Writer:
    def __init__(
        self, handover: Handover, folder: Path, progress: Progress, relative: bool
    ) -> None:
        self._handover, self._model_source, self._tuned = (
            handover,
            handover.model_source,
            handover.parameters,
        )
        self._folder, self._progress, self._relative = folder, progress, relative

    def anew(self) -> str:
        if tag := self._model_source.tag:
            self._warn_if_replaced(tag, self._model_source.digest)
            instructions = [Instruction("FROM", tag)]
        else:
            instructions = self._files(FILE_KEYWORDS) + self._texts([])
        instructions += self._tuned_lines([])
        # A licence can run to pages, and would hide what was tuned.
        instructions.sort(key=lambda line: line.keyword == "LICENSE")
        return self._written(instructions, "\n") + "\n"

    def edited(self, own: UsersModelfile, newline: str) -> str:
        """The user's file, in which no character changes outside the lines that must."""
        text = re.sub(rf"\A(?:{_MARK}[^\r\n]*[\r\n]+)+", "", own.text)
        located = parse(text, own.path)
        theirs = [tidied(item.instruction)[0] for item in located]
        replaced = self._replaced_files(own, theirs)
        pending = {keyword: self._files([keyword]) for keyword in replaced}
        pieces, position = [], 0
        for item in located:
            line, comment = tidied(item.instruction)
            lines = pending.pop(line.keyword, []) if line.keyword in replaced else None
            lines = [self._changed(line, own)] if lines is None else lines
            if lines != [item.instruction]:
                comment = " ".join(comment.split())
                pieces += [text[position : item.start], comment and comment + newline]
                pieces.append(self._written(lines, newline))
                position = item.end
        pieces.append(text[position:] + ("" if text.endswith(("\n", "\r")) else newline))
        added = self._tuned_lines(theirs)
        if "FROM" in replaced:  # a file of weights hands down nothing
            unnamed = set(FILE_KEYWORDS) - {line.keyword for line in theirs}
            added += self._files(unnamed) + self._texts(theirs)
        return "".join(pieces) + (self._written(added, newline) + newline if added else "")

    def _replaced_files(self, own: UsersModelfile, theirs: list[Instruction]) -> set[str]:
        """The keywords whose lines no longer lead to what was timed."""
        replaced = {"FROM"} if own.other_weights and not own.parent else set()
        for line in theirs:
            if line.keyword in set(FILE_KEYWORDS) - replaced and line.value in own.stamps:
                path = beside(Path(own.path).parent, line.value)
                if stamp(path) != own.stamps[line.value]:
                    self._progress.warn(
                        f"{path} has changed or moved since the study, so {line.keyword} names "
                        "the weights that were timed."
                    )
                    replaced.add(line.keyword)
        if own.parent and "FROM" not in replaced:
            self._warn_if_replaced(own.parent, own.parent_digest)
        return replaced

    def _changed(self, line: Instruction, own: UsersModelfile) -> Instruction:
        if line.keyword == "PARAMETER" and line.name in self._tuned:
            return parameter_lines(line.name, self._tuned[line.name])[0]
        if line.keyword not in FILE_KEYWORDS:
            return line
        if line.value in own.stamps:
            return replace(line, value=self._rebased(line.value, Path(own.path).parent))
        # Ollama would take a file of that name for the model.
        shadowed = os.path.lexists(beside(self._folder, line.value))
        return replace(line, value=own.parent or "") if own.other_weights or shadowed else line

    def _rebased(self, value: str, old_folder: Path) -> str:
        path, folder = beside(old_folder, value), beside(self._folder, ".")
        fixed = Path(value).is_absolute() or value.startswith("~")
        if fixed or (self._relative and beside(folder, value) == path):
            return value
        # Past a link, or on another drive, there is no telling what `..` will mean.
        if self._relative and folder == folder.resolve() and folder.drive == path.drive:
            return Path(os.path.relpath(path, folder)).as_posix()
        return str(path)

    def _files(self, keywords: Iterable[str]) -> list[Instruction]:
        lines = []
        for file in (file for file in self._model_source.files if file.keyword in keywords):
            found, copy = self._handover.weights(file, self._folder), self._folder / copy_name(file)
            if not file.cached and found == Path(file.path):
                lines.append(Instruction(file.keyword, file.path))
                continue
            if not (copy.is_file() and copy.stat().st_size == file.size):
                link_or_copy(found, copy)
            place = f"./{copy.name}" if self._relative else str(copy.absolute())
            lines.append(Instruction(file.keyword, place))
        return lines

    def _texts(self, theirs: list[Instruction]) -> list[Instruction]:
        """What the model has beside its files, bar the tuned lines and what `theirs` gives."""
        self._warn_of_the_unsayable()
        last = {_slot(line): line for line in theirs}
        given = {slot for slot, line in last.items() if line.value or line.name}
        given |= {("PARAMETER", name) for name in self._tuned}
        return [line for line in self._model_source.instructions if _slot(line) not in given]

    def _tuned_lines(self, theirs: list[Instruction]) -> list[Instruction]:
        given = {_slot(line) for line in theirs}
        lines = (parameter_lines(name, value)[0] for name, value in self._tuned.items())
        return [line for line in lines if _slot(line) not in given]

    def _written(self, instructions: list[Instruction], newline: str) -> str:
        lines = []
        for instruction in instructions:
            text, exact = write(instruction)
            if not exact:
                self._progress.warn(
                    f"A Modelfile can't hold this model's {instruction.keyword} exactly: it has "
                    f"non-printing characters, or a line that ends in three quotes. {_EXACT}"
                )
            lines.append(text)
        return newline.join(lines)

    def _warn_of_the_unsayable(self) -> None:
        model_source = self._model_source
        if lost := sorted(model_source.parameters.keys() - PARAMETER_TYPES.keys()):
            self._progress.warn(
                f"The Modelfile leaves out {', '.join(lost)}, which Ollama no longer reads there."
            )
        keywords = {line.keyword for line in model_source.instructions}
        if not model_source.parameters.get("stop") and keywords & {"TEMPLATE", "RENDERER"}:
            self._progress.warn(
                "This model has no stop strings, which a Modelfile can't say: `ollama create` "
                f"may add some that it derives from the weights. {_EXACT}"
            )

    def _warn_if_replaced(self, tag: str, digest: str | None) -> None:
        if self._handover.host:
            return
        try:
            store = Store(Path(self._handover.study.record.store))
            models = store.meanings(name) if (name := store.name_for(tag)) else []
        except TunerError:
            return
        if models and digest not in [model.digest for model in models]:
            self._progress.warn(
                f"{tag} has changed since the study. Tune it again for figures that hold."
            )


def _slot(line: Instruction) -> tuple[str, str]:
    """Equal for lines of which a Modelfile's own override a parent's. Licences add up."""
    return line.keyword, {"PARAMETER": line.name, "LICENSE": line.value}.get(line.keyword, "")
