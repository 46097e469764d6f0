"""What is left for the user to do, as sentences with commands that can be copied."""

from pathlib import Path

from tuner.core.decision import Verdict
from tuner.export import cautions
from tuner.export.edits import edits
from tuner.export.folder import MODELFILE
from tuner.export.handover import Handover
from tuner.export.server_steps import Steps, server_steps
from tuner.knobs import config as configs
from tuner.ollama.installation import installed_as
from tuner.ollama.service_kind import Kind
from tuner.storage.database import Storage
from tuner.study.notes import show_speedup
from tuner.study.result import result_of
from tuner.study.verdict import decision_of
from tuner.system.files import DEFAULT_STORAGE
from tuner.system.quoting import terminal_command


def after_tuning(handover: Handover, storage: Storage) -> Steps:
    """From the files that the study wrote."""
    out = Path(handover.study.out)
    if not handover.study.out or not (out / MODELFILE).is_file():
        return without_files(handover, storage)
    out = out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out
    result = result_of(handover.study)
    if (nearest := result.nearest) is not None:
        export = _tune(handover, storage, "export", "--trial", str(nearest))
        return [(f"Your own settings are written to {out}. For the nearest trial:", [export])]
    if decision_of(handover.study).verdict is Verdict.UNCONFIRMED:
        return [(f"Your own settings are written to {out}. There is nothing to install yet.", [])]
    if handover.price:
        return without_files(handover, storage)
    if not handover.changes_anything and result.offers:
        return [(f"Your own settings are written to {out}.", [])]
    if not handover.changes_anything:
        return [(f"There is nothing to change. Your settings are written to {out}.", [])]
    kind = installed_as(handover.host)
    # `ollama create` would replace a model of that name, and wouldn't see that theirs has changed.
    create = _tune(handover, storage, "apply", "--name", handover.model_name)
    if server := _server(handover, storage, kind):
        server.append(_verify(handover, storage, "Check that your server runs it"))
    use = [("To use it:", [create])]
    if lines := edits(handover):
        changed = ("These lines of your Modelfile change:", lines)
        use = [
            changed,
            (f"Your file is untouched, and {out / MODELFILE} has them. To use it:", [create]),
        ]
    return [*use, *_client(handover), *server, *_modelfile_alone(handover, storage)]


def without_files(handover: Handover, storage: Storage | None = None) -> Steps:
    """Without `storage` these hold no path of the user's, and can be passed on."""
    if not handover.changes_anything or decision_of(handover.study).verdict is Verdict.UNCONFIRMED:
        return []
    apply = _tune(handover, storage, "apply", *handover.trial_option, "--name", handover.model_name)
    return [
        (f"{handover.price} Create the tuned model in your Ollama:".lstrip(), [apply]),
        *_client(handover),
        *_server(handover, storage, installed_as(handover.host) if storage else Kind.UNKNOWN),
        *_modelfile_alone(handover, storage),
        _verify(handover, storage, "Check the gain again, as after an upgrade"),
    ]


def after_apply(
    handover: Handover,
    storage: Storage,
    name: str,
    host: str,
    original: str | None,
    untuned: str | None = None,
) -> Steps:
    steps = _server(handover, storage, installed_as(host))
    steps = steps or [("No server setting has to change.", [])]
    steps = [*_client(handover), *steps]
    if handover.is_winner and handover.changes_anything:
        moved = ("--model", untuned) if untuned else ()
        check = "Check that your server runs it as it was timed"
        steps.append(_verify(handover, storage, check, "--host", host, "--name", name, *moved))
    if original:
        undo = _command("ollama", "cp", original, name)
        return [*steps, (f"The model that it replaced is kept as {original}. To undo:", [undo])]
    return [*steps, (f"Call it as {name}. To remove it:", [_command("ollama", "rm", name)])]


def _verify(
    handover: Handover, storage: Storage | None, sentence: str, *options: str
) -> tuple[str, list[str]]:
    study = handover.study
    was_typed = any(prompt.source == "(argument)" for prompt in study.record.prompts)
    again = ", adding your --prompt" if was_typed and not study.texts else ""
    return f"{sentence}{again}:", [_tune(handover, storage, "verify", *options)]


def _client(handover: Handover) -> Steps:
    return [(sentence, []) for sentence in handover.client_needs]


def _server(handover: Handover, storage: Storage | None, kind: Kind) -> Steps:
    if not handover.new_variables:
        return []
    trial = handover.trial_option
    steps = server_steps(
        handover, kind, lambda form: _tune(handover, storage, "export", *trial, "--format", form)
    )
    said = list(cautions.of_variables(handover.study, handover.trial))
    if storage and handover.is_winner:  # the names of their other models are the user's own
        said += cautions.of_other_models(decision_of(handover.study).other_models)
    return [*steps, (" ".join(said), [])] if said else steps


def _modelfile_alone(handover: Handover, storage: Storage | None) -> Steps:
    study = handover.study
    decision = decision_of(study)
    if not handover.new_variables or decision.verdict is not Verdict.FASTER:
        return []
    if not decision.modelfile_only:
        return [("The gain is for both together; --no-server-changes tunes a Modelfile alone.", [])]
    number, speedup = decision.modelfile_only
    changes = configs.describe(configs.changes(study.trial(number).config, study.space.baseline))
    gain = f"{show_speedup(speedup)} with {changes}"
    export = _tune(handover, storage, "export", "--trial", str(number))
    return [(f"If you can't change the server, a Modelfile alone gives {gain}:", [export])]


def _tune(handover: Handover, storage: Storage | None, name: str, *options: str) -> str:
    where = ("--storage", str(storage)) if storage and str(storage) != DEFAULT_STORAGE else ()
    study = handover.study.name
    words = (*where, *options, "--", study) if study.startswith("-") else (study, *where, *options)
    return _command("tune", name, *words)


def _command(*words: str) -> str:
    return terminal_command(words)
