"""The search: ask for a configuration, measure it, and examine it if it is fast enough to win."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.deadline import Deadline
from tuner.core.outcome import Measure, Status, Trial
from tuner.core.progress import Progress
from tuner.core.units import show_seconds
from tuner.measure.guard import Guard
from tuner.search.frontier import Frontier
from tuner.search.priors import Priors
from tuner.search.samplers import SAMPLERS
from tuner.search.surrogate import Surrogate
from tuner.study.costs import Costs
from tuner.study.study import Study

HOPELESS = 1.3  # times the best trial; noise alone doesn't put a contender that far behind
CONTENDS = 1.05
RETIME_EVERY = 12


@dataclass
class Search:
    study: Study
    measure: Measure
    guard: Guard
    priors: Priors
    deadline: Deadline = field(default_factory=Deadline)
    progress: Progress = field(default_factory=Progress)
    # The seconds to leave for what follows the search, and those that it is expected to take.
    reserve: Callable[[], tuple[float, float]] = lambda: (0, 0)

    def run(
        self, trials: int, sampler: str = "guided", seed: int = 0, hints: Sequence[Config] = ()
    ) -> None:
        """Go on until the study has this many trials. `hints` are tried first."""
        study = self.study
        seed += 1000 * len(study.trials)  # or a resumed study would draw the same numbers again
        frontier = Frontier(study, seed)
        proposer = SAMPLERS[sampler](study, frontier, self.priors, seed, hints)
        resumed = study.searched > 1
        self._examine_contenders()
        while study.searched < trials:
            frontier.update()
            cost, (reserved, afterwards) = Costs.of(study).trial, self.reserve()
            if not frontier.open:
                self.progress.note(
                    f"The search ends at {study.searched} trials: every distinct configuration "
                    "has been tried or ruled out."
                )
                return
            if self.deadline.left < reserved + cost:
                self.progress.note("The search ends here, to leave time for confirmation.")
                return
            to_go = min(trials - study.searched, len(frontier.open))
            left = min(to_go * cost + afterwards, self.deadline.left)
            self.progress.stage(self._headline(), study.searched, study.searched + to_go, left)
            if resumed or study.searched % RETIME_EVERY == 0:
                resumed = False
                if sample := self.measure(study.space.baseline).sample:
                    study.add_retiming(sample)
            asked, config = study.ask(proposer)
            try:
                outcome = self.measure(
                    config, give_up_after=HOPELESS * self._best_seconds(), known=self._known()
                )
            except BaseException:
                study.drop(asked)
                raise
            number = study.tell(asked, outcome).number
            self._examine_contenders()
            self.progress.note(describe_trial(study.trial(number), study.space.baseline))

    def ranked(self) -> list[Trial]:
        """The trials that may win, best first, by all the evidence and not one lucky sample."""
        trials = self.study.admitted()
        predicted = Surrogate(self.study, self.priors).predict([t.config for t in trials])
        return [trials[index] for index in np.argsort(predicted.seconds)]

    def expected_gain(self, before: Config, after: Config) -> tuple[float, float]:
        """What the trials say of one against the other: the log ratio, and its uncertainty."""
        predicted = Surrogate(self.study, self.priors).predict([before, after], against=after)
        return float(np.log(predicted.seconds[0] / predicted.seconds[1])), predicted.spread[0]

    def _best_seconds(self) -> float:
        return self.study.admitted()[0].seconds

    def _headline(self) -> str:
        best = self._best_seconds()
        return f"Best so far {show_seconds(best)}, {self.study.trials[0].seconds / best:.2f}×"

    def _known(self) -> dict[str, int]:
        timed = (trial for trial in self.study.trials if trial.outcome.sample)
        return {configs.key(trial.outcome.effective): trial.number for trial in timed}

    def _examine_contenders(self) -> None:
        for trial in sorted(self.study.trials, key=lambda trial: trial.seconds):
            if trial.seconds > CONTENDS * self._best_seconds():
                return
            self.guard.examine(trial.config)


def describe_trial(trial: Trial, baseline: Config) -> str:
    outcome = trial.outcome
    result = show_seconds(trial.seconds) if outcome.sample else ""
    line = f"{trial.number:>4} {result:>8}  "
    line += configs.describe(configs.changes(trial.config, baseline)) or "your settings"
    if outcome.status is not Status.MEASURED:
        line += f" [{outcome.status}: {outcome.reason}]"
    return line + (" [noisy]" if outcome.sample and outcome.sample.noisy else "")
