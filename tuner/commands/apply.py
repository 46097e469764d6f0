"""Creating a trial's model in the user's own Ollama."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.export.handover import Handover
from tuner.export.users_models import Library, Shown
from tuner.ollama.address import Address
from tuner.ollama.capabilities import require_supported
from tuner.ollama.errors import OllamaError
from tuner.ollama.model import Name

_LONGEST_PART = 80  # of a name, in Ollama


@dataclass(frozen=True)
class Applied:
    study: str
    trial: int
    model: str
    host: str
    replaced: bool
    original: str | None  # where the model that was tuned is now, if this took its name
    variables: dict[str, str]  # that the server has yet to be given


@contextmanager
def users_library(host: str | None, progress: Progress) -> Iterator[Library]:
    library = Library(Address.of(host), Deadline(), progress)
    try:
        with library:
            require_supported(library.version())
            yield library
    except OllamaError as failure:
        raise TunerError(f"{library.address} said: {failure}. Its log may say more.") from None


def free_name(handover: Handover) -> str | None:
    """The suggested name, if the user's server runs and has no model of that name."""
    try:
        with users_library(handover.host, Progress()) as library:
            return None if library.find(handover.model_name) else handover.model_name
    except TunerError:
        return None


def apply(
    handover: Handover, name: str, host: str | None, force: bool, progress: Progress
) -> Applied:
    parsed = Name.parse(name)
    if not parsed or not name.isascii() or max(len(parsed.model), len(parsed.tag)) > _LONGEST_PART:
        raise BadInput(
            f"{name!r} is no model name. Use up to {_LONGEST_PART} letters, digits, _, - and ., "
            f"as in --name {handover.model_name}."
        )
    with users_library(handover.host if host is None else host, progress) as library:
        existing, original = library.find(name), None
        if existing and not force:
            raise BadInput(
                f"{library.address} already has {existing}. Choose another --name, or add "
                "--force to replace it."
            )
        if existing and existing.lower() == (handover.baseline.parent or "").lower():
            # Ollama deletes the weights of a model that is replaced, and the baseline with them.
            original = str(replace(parsed, tag=f"{parsed.tag}-untuned"))
            if library.find(original):
                raise BadInput(
                    f"{existing} is the model that was tuned, and {original}, where it would be "
                    "kept, is taken. Choose another --name, or move that with `ollama cp` and `rm`."
                )
        creation = library.creation(handover)
        if existing and original:
            library.copy(existing, original)
        library.make(existing or name, creation)
        for difference in Shown(name, library.show(existing or name)).differences(handover):
            progress.warn(f"{name} is not quite the trial: {difference}.")
    study, trial, variables = handover.study.name, handover.trial.number, handover.new_variables
    return Applied(study, trial, name, str(library.address), bool(existing), original, variables)
