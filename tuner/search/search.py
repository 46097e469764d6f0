"""The search: ask for a configuration, measure it, and examine it if it is fast enough to win."""

import math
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
from tuner.search.surrogate import Array, surrogate_for
from tuner.study.costs import Costs
from tuner.study.study import Study

HOPELESS = 1.2  # times the best, and then twice the noise on top
RETIME_EVERY = 8
NOISY, REPEAT_EVERY, LEADERS = 0.08, 3, 3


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
        if trials <= study.spent_within:  # a changed limit decides anew, but starts no search
            return
        while study.searched < trials:
            frontier.update()
            costs, (reserved, afterwards) = Costs.of(study), self.reserve()
            if not frontier.open:
                study.spent_within = trials
                self.progress.note(
                    f"The search ends at {study.searched} trials: every distinct configuration "
                    "has been tried or ruled out."
                )
                return
            if self.deadline.left < reserved + costs.trial:
                self.progress.note("The search ends here, to leave time for confirmation.")
                return
            to_go = min(trials - study.searched, len(frontier.open))
            left = min(costs.search(to_go) + afterwards, self.deadline.left)
            self.progress.stage(self._headline(), study.searched, study.searched + to_go, left)
            if resumed or self._pace_is_in_doubt():
                resumed = False
                if sample := self.measure(study.space.baseline).sample:
                    study.add_retiming(sample)
            if (leader := self._leader_in_doubt()) and (
                again := self.measure(leader.config).sample
            ):
                study.add_repeat(leader, again)
            patience = self._patience()
            asked, config = study.ask(proposer)
            try:
                outcome = self.measure(config, give_up_after=patience, known=self._known())
            except BaseException:
                study.drop(asked)
                raise
            number = study.tell(asked, outcome).number
            self._examine_contenders()
            self.progress.note(describe_trial(study.trial(number), study.space.baseline))

    def ranked(self) -> list[Trial]:
        """The trials that may win, best first, by all the evidence and not one lucky sample."""
        trials = self.study.admitted()
        return [trials[index] for index in np.argsort(self._predict(trials))]

    def expected_gain(self, before: Config, after: Config) -> tuple[float, float]:
        """What the trials say of one against the other: the log ratio, and its uncertainty."""
        predicted = surrogate_for(self.study, self.priors).predict([before, after], against=after)
        return float(np.log(predicted.seconds[0] / predicted.seconds[1])), predicted.spread[0]

    def _predict(self, trials: list[Trial]) -> Array:
        return surrogate_for(self.study, self.priors).predict([t.config for t in trials]).seconds

    def _patience(self) -> float:
        """The seconds past which a call can't be a winner's, at the machine's present pace."""
        model, best = surrogate_for(self.study, self.priors), self.ranked()[0]
        expected = max(self._predict([best])[0] * model.pace(), best.seconds)
        return float(HOPELESS * expected * (1 + 2 * model.noise))

    def _pace_is_in_doubt(self) -> bool:
        study = self.study
        last = study.retimings[-1][0] if study.retimings else 0
        since = [trial.outcome.status for trial in study.trials if trial.number > last]
        # Trials that are given up tell nothing of the machine, which may be what is slow.
        return len(since) >= RETIME_EVERY or since[-3:] == [Status.TOO_SLOW] * 3

    def _leader_in_doubt(self) -> Trial | None:
        """A leading trial that deserves another sample, where noise hides which is the best."""
        study = self.study
        if study.searched % REPEAT_EVERY or surrogate_for(study, self.priors).noise < NOISY:
            return None
        repeated = [of for _, of, _ in study.repeats] + [0] * len(study.retimings)
        return min(self.ranked()[:LEADERS], key=lambda trial: repeated.count(trial.number))

    def _headline(self) -> str:
        best = self.ranked()[0]
        own, seconds = self._predict([self.study.trials[0], best])
        return f"Best so far: trial {best.number}, about {own / seconds:.2f}×"

    def _known(self) -> dict[str, int]:
        timed = (trial for trial in self.study.trials if trial.outcome.sample)
        return {configs.key(trial.outcome.effective): trial.number for trial in timed}

    def _examine_contenders(self) -> None:
        timed = [trial for trial in self.study.trials if trial.outcome.sample]
        predicted, best = self._predict(timed), math.inf
        for index in np.argsort(predicted):
            trial = timed[index]
            fastest_sample = trial.seconds < self.study.admitted()[0].seconds
            if (predicted[index] < best or fastest_sample) and self.guard.examine(trial.config):
                best = min(best, predicted[index])


def describe_trial(trial: Trial, baseline: Config) -> str:
    outcome = trial.outcome
    result = show_seconds(trial.seconds) if outcome.sample else ""
    line = f"{trial.number:>4} {result:>8}  "
    line += configs.describe(configs.changes(trial.config, baseline)) or "your settings"
    if outcome.status is not Status.MEASURED:
        line += f" [{outcome.status}: {outcome.reason}]"
    return line + (" [noisy]" if outcome.sample and outcome.sample.noisy else "")
