"""One trial, as the user needs it: a model to create, and variables for their server."""

from dataclasses import dataclass

from tuner.core import config as configs
from tuner.core.config import Value
from tuner.core.decision import Verdict
from tuner.core.errors import BadInput
from tuner.core.outcome import Trial
from tuner.study.identity import slug
from tuner.study.records import Recipe
from tuner.study.result import decision_of
from tuner.study.study import Study


@dataclass(frozen=True)
class Handover:
    study: Study
    trial: Trial
    recipe: Recipe

    @classmethod
    def of(cls, study: Study, number: int | None = None) -> "Handover":
        """The winner, unless a trial is named."""
        number = decision_of(study).winner if number is None else number
        trial = next((trial for trial in study.trials if trial.number == number), None)
        if trial is None:
            raise BadInput(f"{study.name} has no trial {number}. `tune show --trials` lists them.")
        recipe = study.recipe(str(trial.config["quantization"]))
        if not trial.outcome.sample or not recipe:
            raise BadInput(
                f"Trial {number} was not measured ({trial.outcome.status}: "
                f"{trial.outcome.reason}). `tune show --trials` lists those that were."
            )
        return cls(study, trial, recipe)

    @property
    def parameters(self) -> dict[str, Value]:
        """The lines to add or change. Those that the user's client sends would be overridden."""
        return {
            name: value
            for name, value in configs.request_options(self.trial.config).items()
            if value != self.recipe.parameters.get(name)
            and name not in self.study.record.client_options
        }

    @property
    def new_variables(self) -> dict[str, str]:
        return configs.server_variables(configs.changes(self.trial.config, self.study.record.own))

    @property
    def variables(self) -> dict[str, str]:
        """All that the server ran with, the user's own settings included."""
        return self.study.record.settings | self.new_variables

    @property
    def model_name(self) -> str:
        """A suggestion for `ollama create`."""
        label = self.study.record.model.replace("\\", "/").rstrip("/").rpartition("/")[2]
        return f"{slug(label.removesuffix(':latest').removesuffix('.gguf'))}-tuned"

    @property
    def claim(self) -> str:
        """What was measured for this trial, in a sentence."""
        decision, outcome = decision_of(self.study), self.trial.outcome
        if self.trial.number != decision.winner:
            refused = f" It was refused: {outcome.reason}." if outcome.reason else ""
            return f"Trial {self.trial.number}, which is not the winner.{refused}"
        speedup = decision.speedup
        if decision.verdict is Verdict.FASTER:
            interval = f"95% interval {speedup.low:.2f} to {speedup.high:.2f}"
            return f"Measured {speedup.ratio:.2f} times as fast as before ({interval})."
        if decision.verdict is Verdict.NO_GAIN:
            return "Your own settings: nothing was measurably faster."
        return "The best found so far. Its gain is unconfirmed."
