"""After the verdict: which of the user's other models the winner's variables could harm."""

from contextlib import suppress
from dataclasses import replace

from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.decision import OtherModel, Verdict
from tuner.core.errors import BadInput
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.core.sizing import GIB
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.storage.repository import Repository

MOST_TRIED = 3
SMALL_BYTES = 2 * GIB  # such a load is cheap, as is one no larger than the study's own


def try_other_models(repository: Repository, setup: ServerSetup, progress: Progress) -> None:
    study = repository.study
    decision = study.last_decision
    if not decision or decision.verdict not in (Verdict.FASTER, Verdict.WITHIN_LIMITS):
        return
    own, winner = study.record.own, study.trial(decision.winner).config
    if decision.other_models or not (exposed := _exposed(setup, configs.changes(winner, own))):
        return

    def save() -> None:
        repository.save_decision(replace(decision, other_models=list(exposed.values())))

    save()  # the time may run out in a load
    for name in _cheap_to_try(setup, list(exposed)):
        progress.stage(f"Trying {name} with the winner's server settings")
        with suppress(TrialFailed):  # the GPU was taken, which says nothing of the model
            exposed[name] = _tried(exposed[name], setup, winner, own)
            save()


def _exposed(setup: ServerSetup, changes: Config) -> dict[str, OtherModel]:
    harms, found = configs.harms(changes), {}
    for name, model in setup.other_models.items() if harms else ():
        with suppress(BadInput):
            if variables := [
                variable for variable, harm in harms.items() if harm.to in model.parts
            ]:
                found[name] = OtherModel(name, variables)
    return found


def _cheap_to_try(setup: ServerSetup, names: list[str]) -> list[str]:
    """The largest first, as they have least room, and each file of weights once."""
    limit = max(setup.server.variants.model.weights.size, SMALL_BYTES)
    by_weights = {setup.other_models[name].weights: name for name in reversed(names)}
    cheap = sorted((w for w in by_weights if w.size <= limit), key=lambda w: -w.size)
    return [by_weights[weights] for weights in cheap[:MOST_TRIED]]


def _tried(other: OtherModel, setup: ServerSetup, winner: Config, own: Config) -> OtherModel:
    assert setup.try_other
    model = setup.other_models[other.name]
    failure = setup.try_other(model, winner)
    if failure and setup.try_other(model, own):
        return other  # it fails here anyway
    return replace(other, was_tried=True, failure=failure)
