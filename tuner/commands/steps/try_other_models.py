"""Whether a winner's variables harm the user's other models, which share the server."""

from contextlib import suppress
from dataclasses import replace

from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.decision import OtherModel
from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.core.sizing import GIB
from tuner.core.values import Config
from tuner.knobs import Place
from tuner.knobs import config as configs

MOST_TRIED = 3
SMALL_BYTES = 2 * GIB  # such a load is cheap, as is one no larger than the study's own


class OtherModels:
    def __init__(self, setup: ServerSetup, own: Config, progress: Progress) -> None:
        self._setup, self._own, self._progress = setup, own, progress
        self._known: dict[str, list[OtherModel]] = {}

    def under(self, config: Config) -> list[OtherModel]:
        """The models that its variables could harm, of which the cheapest are tried."""
        changes = configs.at(Place.SERVER, configs.changes(config, self._own))
        if (known_as := configs.key(changes)) not in self._known:
            exposed = _exposed(self._setup, changes)
            for name in _cheap_to_try(self._setup, list(exposed)):
                self._progress.stage(f"Trying {name} with the new server settings")
                exposed[name] = _tried(exposed[name], self._setup, config, self._own)
            self._known[known_as] = list(exposed.values())
        return self._known[known_as]

    def why_harmful(self, config: Config) -> str:
        """The reason leaves the model's name out, because a report is passed on to others."""
        for other in self.under(config):
            if other.failure:
                variables = ", ".join(other.exposed_to)
                self._progress.note(f"Your {other.name} fails with {variables}: {other.failure}")
                return f"another of your models fails with its {variables}"
        return ""


def _exposed(setup: ServerSetup, changes: Config) -> dict[str, OtherModel]:
    harms, found = configs.harms(changes), {}
    for name, model in sorted(setup.other_models.items()) if harms else ():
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
