"""Creating a trial's model in the user's own Ollama."""

from dataclasses import dataclass, replace

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.export.handover import Handover
from tuner.export.library import Library
from tuner.ollama.installation import server_url
from tuner.ollama.model import Name


@dataclass(frozen=True)
class Applied:
    study: str
    trial: int
    model: str
    host: str
    replaced: bool
    original: str | None  # where the model that was tuned is now, if this took its name
    variables: dict[str, str]  # that the server has yet to be given


def apply(
    handover: Handover, name: str, host: str | None, force: bool, progress: Progress
) -> Applied:
    if not (parsed := Name.parse(name)) or not name.isascii():
        raise BadInput(
            f"{name!r} is no model name. Use letters, digits, _, - and ., as in "
            f"--name {handover.model_name}."
        )
    with Library(server_url(host)) as library:
        existing, original = library.find(name), None
        if existing and not force:
            raise BadInput(
                f"{library.address} already has {existing}. Choose another --name, or add "
                "--force to replace it."
            )
        if existing and existing.lower() in _sources(handover):
            # Ollama deletes the weights of a model that is replaced, and the baseline with them.
            original = str(replace(parsed, tag=f"{parsed.tag}-untuned"))
            if library.find(original):
                raise BadInput(
                    f"{existing} is the model that was tuned, and {original}, where it would be "
                    "kept, is taken. Choose another --name, or move that with `ollama cp` and `rm`."
                )
            library.copy(existing, original)
        library.create(existing or name, handover, progress)
        for difference in library.show(existing or name).differences(handover):
            progress.warn(f"{name} is not quite what was timed: {difference}.")
    study, trial, variables = handover.study.name, handover.trial.number, handover.new_variables
    return Applied(study, trial, name, library.address, bool(existing), original, variables)


def _sources(handover: Handover) -> set[str]:
    own = Handover.of(handover.study, handover.study.trials[0].number).recipe
    tags = own.tag, own.modelfile and own.modelfile.parent
    return {tag.lower() for tag in tags if tag}
