"""What has become of the user's model since the study.

A trial holds the model's texts and weights as they were. Handing it over would undo whatever the
user has changed since, and would claim a gain for something that wasn't timed.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.export.handover import Handover, copy_name
from tuner.export.shown import NO_STOP, Shown
from tuner.export.users_models import UNTUNED, Library
from tuner.knobs import config as configs
from tuner.models.modelfile_layers import parameter_lines, tidied
from tuner.models.resolve import beside, stamp
from tuner.ollama.address import Address
from tuner.ollama.errors import OllamaError
from tuner.ollama.model import Name, is_blob
from tuner.ollama.modelfile import FILE_KEYWORDS, Instruction, parse
from tuner.ollama.store import Store
from tuner.study.records import ModelSource, UsersModelfile
from tuner.study.study import Study
from tuner.system.files import read_text

_Settings = dict[tuple[str, str], list[Instruction]]


class Changed(TunerError):
    def __init__(self, what: object) -> None:
        super().__init__(
            f"{what} has changed since the study, whose trials would undo that change. Run the "
            "study's command again, to tune the model as it is now."
        )


class _Models(Protocol):
    def meanings(self, name: str) -> list[Shown]: ...

    def copies_of(self, name: str) -> list[str]: ...


class _StoredModels:
    def __init__(self, study: Study) -> None:
        self._store = Store(Path(study.record.store))
        self.names: dict[str, Name] = {}
        with suppress(TunerError):
            self.names = {str(name).lower(): name for name in self._store.names()}

    def meanings(self, name: str) -> list[Shown]:
        with suppress(BadInput, OSError, ValueError):
            if is_blob(runners := self._store.blob(name)):  # one runner's model, by its digest
                return [Shown.stored(self._store.model_in(runners, Name("", "", name, "")))]
            if found := self.names.get(str(Name.parse(name)).lower()):
                models, older = self._store.meanings(found), self._store.manifest(found)
                # `create` leaves an entry of the older layout as it was, and the name has moved on.
                if models[1:] and older.exists():
                    is_left = models[-1].digest == self._store.model_in(older, found).digest
                    models = models[:-1] if is_left else models
                return [Shown.stored(model) for model in models]
        return []

    def copies_of(self, name: str) -> list[str]:
        start = f"{Name.parse(name)}-{UNTUNED}".lower()
        return [str(found) for key, found in self.names.items() if key.startswith(start)]


def checked(handover: Handover, library: Library | None = None) -> Handover:
    """The trial by the names that its parts have now, unless the user's model has changed.

    A study of a running server is checked on `library`, or else on that server if it answers.
    """
    if not handover.host:
        return _checked(handover, _StoredModels(handover.study))
    if library:
        return _checked(handover, library)
    with Library(Address.of(handover.host), Deadline(), Progress()) as server:
        try:
            server.version()
        except TunerError:
            return handover
        with suppress(OllamaError):
            return _checked(handover, server)
    return handover


def with_present_names(handover: Handover) -> Handover:
    """For a run that has just timed the model, which a running server therefore still has."""
    return handover if handover.host else _renamed(handover, _StoredModels(handover.study))


def tuned_name(study: Study) -> str | None:
    """The stored model that was tuned, or on which the Modelfile builds."""
    return _tuned(study)[0]


def _tuned(study: Study) -> tuple[str | None, str | None]:
    if not (source := study.model_sources.get(configs.variant(study.record.own))):
        return None, None
    own = source.modelfile
    return (own.parent, own.parent_digest) if own else (source.tag, source.digest)


def _checked(handover: Handover, models: _Models) -> Handover:
    name, digest = _tuned(handover.study)
    now = models.meanings(name) if name else []
    is_as_tuned = not now or any(shown.digest == digest for shown in now)
    if not is_as_tuned and not any(_is_trial(now[0], t) for t in _trials(handover.study)):
        raise Changed(name)
    if own := handover.model_source.modelfile:
        own = _present_file(own, handover)
        handover = replace(handover, model_source=replace(handover.model_source, modelfile=own))
    return _renamed(handover, models)


def _trials(study: Study) -> Iterator[Handover]:
    for trial in study.trials:
        if source := study.model_sources.get(configs.variant(trial.config)):
            yield Handover(study, trial, source)


def _is_trial(shown: Shown, trial: Handover) -> bool:
    """Whether the user has put this trial in their model's place."""
    if trial.host and trial.has_own_weights and not trial.parameters:
        return False  # the change is in something that such a study doesn't note
    # Ollama may rewrite weights that it is sent, and they then have another digest.
    was_sent = not trial.has_own_weights and not trial.host
    alike = was_sent and shown.quantization == trial.trial.config["quantization"]
    return (alike or shown.has_files_of(trial)) and not shown.differences(trial)


def _renamed(handover: Handover, models: _Models) -> Handover:
    def holder(name: str | None, digest: str | None) -> str | None:
        """Where no model is as it was timed, the trial is made of its files."""
        if not name:
            return None
        now = models.meanings(name)
        if any(shown.digest == digest for shown in now):
            return name
        for copy in models.copies_of(name):
            if any(shown.digest == digest for shown in models.meanings(copy)):
                return copy
        if now and handover.host:
            raise Changed(name)
        # A store that can't be read shows nothing, and the name is then all that there is to go by.
        return None if isinstance(models, _StoredModels) and models.names else name

    source: ModelSource = handover.model_source
    own = source.modelfile
    if own and (parent := holder(own.parent, own.parent_digest)) != own.parent:
        own = replace(own, parent=parent, other_weights=True)
    source = replace(source, tag=holder(source.tag, source.digest), modelfile=own)
    return replace(handover, model_source=source)


def _present_file(own: UsersModelfile, handover: Handover) -> UsersModelfile:
    path = Path(own.path)
    for value, then in own.stamps.items():
        file = beside(path.parent, value)
        # Ollama touches a blob whenever it reuses it, and its name fixes what it holds.
        if not is_blob(file) and stamp(file) not in ("", then):
            raise Changed(file)
    if not os.path.isfile(path):  # noqa: PTH113 - pathlib raises for a folder that can't be read
        return own
    try:
        text = read_text(path, "Modelfile")
        now = _lines(text)
    except BadInput:
        raise Changed(path) from None
    if now == _lines(own.text):
        return replace(own, text=text)  # it may have newer comments
    before, after = _settings(_lines(own.text)), _settings(now)
    for slot in before.keys() | after.keys():
        lines = after.get(slot, [])
        if lines != before.get(slot) and not (lines and _is_exported(lines, own, handover)):
            raise Changed(path)
    return own


def _is_exported(lines: list[Instruction], own: UsersModelfile, handover: Handover) -> bool:
    """Whether the user has taken these lines of one setting over from a trial."""
    first, trials = lines[0], list(_trials(handover.study))
    if first.keyword in FILE_KEYWORDS:
        folder, sources = Path(own.path).parent, [trial.model_source for trial in trials]
        names = {trial.parent for trial in trials} | {
            s.modelfile and s.modelfile.parent for s in sources
        }
        copies = {copy_name(file, source) for source in sources for file in source.files}
        patterns = [str(beside(folder, value)) for value in own.stamps]
        patterns += [file.path for source in sources for file in source.files]
        return all(
            line.value in names
            or (file := beside(folder, line.value)).name in copies
            or any(map(file.match, patterns))
            for line in lines
        )
    tuned = [parameter_lines(*pair) for trial in trials for pair in trial.parameters.items()]
    inherited = _settings(handover.model_source.instructions).values()
    return lines in (*tuned, *inherited, parameter_lines("stop", NO_STOP))


def _lines(text: str) -> list[Instruction]:
    return [tidied(item.instruction)[0] for item in parse(text, "Modelfile")]


def _settings(lines: Iterable[Instruction]) -> _Settings:
    """The lines that count for each setting. Of a parameter's, bar `stop`, that is the last."""
    found: _Settings = {}
    for line in lines:
        name = line.name if line.keyword == "PARAMETER" else ""
        earlier = found.get((line.keyword, name), []) if name in ("", "stop") else []
        found[line.keyword, name] = [*earlier, line]
    return found
