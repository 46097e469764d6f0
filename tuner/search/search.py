"""The search: ask for a configuration, measure it, and examine it if it is good enough to win."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tuner.core.deadline import Deadline
from tuner.core.metrics import LATENCY
from tuner.core.outcome import PASSING, Depth, Measure, Outcome, Status, Trial
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.measure.calibration import baseline_failed
from tuner.measure.retries import outcome_with_retry
from tuner.quality.guard import Guard
from tuner.search import enough, offers, probes
from tuner.search.candidate_pool import CandidatePool
from tuner.search.priors import Priors
from tuner.search.samplers import SAMPLERS
from tuner.search.second_chances import doubtful
from tuner.search.surrogate import Array, surrogate_for
from tuner.search.trial_lines import describe_trial
from tuner.storage.coordinator import Coordinator
from tuner.study.costs import Costs

HOPELESS = 1.2  # times the best, and then twice the noise on top
MIN_PATIENCE = 1.0  # seconds: giving up costs a restart, and a hiccup can double a short call
RETIME_EVERY = 8
NOISY = 0.08
REPEAT_EVERY = 3
LEADERS = 3
MAX_FAILED_RETRIES = 3  # by then the fault has plainly not passed


@dataclass
class Search:
    coordinator: Coordinator
    measure: Measure
    guard: Guard
    priors: Priors
    deadline: Deadline = field(default_factory=Deadline)
    progress: Progress = field(default_factory=Progress)
    # The seconds to leave for what follows the search, and those that it is expected to take.
    reserve: Callable[[], tuple[float, float]] = lambda: (0, 0)

    def __post_init__(self) -> None:
        self.study = self.coordinator.study
        self._repository = self.coordinator.repository
        self._has_budget = True
        self._told = {trial.number for trial in self.study.trials}

    def run(
        self,
        trials: int | None,
        sampler: str = "guided",
        seed: int = 0,
        hints: Sequence[Config] = (),
    ) -> None:
        """Go on until the study has this many trials, or others have the last ones in hand.

        Without a number, it goes on while that is worth the wait.
        """
        study = self.study
        self._has_budget = trials is not None
        if trials is None:
            is_done = study.last_decision and study.searched >= enough.fewest_trials(study)
            trials = study.searched if is_done else enough.MAX_TRIALS
        seed += 1000 * len(study.trials)  # or a resumed study would draw the same numbers again
        pool = CandidatePool(study, seed)
        proposer = SAMPLERS[sampler](study, pool, self.priors, seed, hints)
        is_new_here = study.machine_id not in study.baseline_samples()
        pace_unknown = is_new_here or len(self._own_trials()) > 1
        pace_unknown &= not Costs.of(study).is_baseline_cut_off
        self.coordinator.catch_up()
        if not self.coordinator.heartbeats.others():
            self._retry_unsettled()
        self._examine_contenders()

        def may_go_on() -> bool:
            return study.searched + len(study.running) < trials and pool.update()

        if trials <= study.exhausted_within:  # a changed limit decides anew, but starts no search
            return
        while may_go_on():
            costs = Costs.of(study)
            _, afterwards = self.reserve()
            if reason := self._why_stop(pool):
                self.progress.note(f"The search ends here, {reason}.")
                return
            to_go = min(trials - study.searched, len(pool.open) + len(study.running))
            searching = costs.search(to_go) / (1 + len(study.running))
            left = min(searching + afterwards, max(self.deadline.left, 0))
            self.progress.stage(self._headline(), study.searched, study.searched + to_go, left)
            if pace_unknown or (self._pace_is_in_doubt() and not costs.is_gain_large):
                pace_unknown = False
                self._time_again(study.trials[0])
            if leader := self._leader_in_doubt():
                self._time_again(leader)
            patience = self._patience()
            if asked := self.coordinator.ask(proposer, may_go_on):
                number, config = asked
                self._repository.finish_trial(number, self._try(config, patience))
                self._examine_contenders()
                self.tell_of_new_trials()
        if study.running or pool.update():
            return
        self._repository.save_exhaustion(trials)
        if study.searched < trials:
            self.progress.note(
                f"The search ends at {study.searched} trials: every distinct configuration "
                "has been tried or ruled out."
            )

    def give_second_chances(self) -> None:
        """Before confirmation, and outside the budget."""
        self._retry_unsettled()
        for trial in doubtful(self.study, self.priors):
            if not self._has_time():
                return
            self.progress.stage(f"Timing trial {trial.number} again")
            if trial.outcome.sample:
                self._time_again(trial)
            elif (outcome := self._try(trial.config, self._patience())).sample:
                self._repository.add_trial(trial.config, outcome)
                self.tell_of_new_trials()

    def try_once(self, config: Config) -> None:
        """Outside the budget."""
        self._repository.add_trial(config, self._try(config, self._patience()))
        self.tell_of_new_trials()

    def tell_of_new_trials(self) -> None:
        for trial in self.study.trials:
            if trial.number not in self._told:
                self._told.add(trial.number)
                self.progress.note(describe_trial(self.study, trial))

    def examine_all(self) -> None:
        """Before confirmation: all workers' contenders, and what may be offered beside a winner."""
        study = self.study
        self._examine_contenders(everyones=True)
        while not study.only_speed_counts:
            trials = study.with_same_answers(or_unexamined=True)
            offered = [*study.front(trials), min(trials, key=study.constraint_ratio)]
            if not (waiting := [trial for trial in offered if study.ruling(trial).pending]):
                return
            self.guard.examine(waiting[0].config)

    def ranked(self) -> list[Trial]:
        """The trials that may win, best first, by all the evidence and not one lucky sample."""
        trials = self.study.admitted()
        return [trials[index] for index in np.argsort(self._predict(trials))]

    def expected_gain(self, before: Config, after: Config) -> tuple[float, float]:
        """What the trials say of one against the other: the log ratio, and its uncertainty."""
        predicted = surrogate_for(self.study, self.priors).predict([before, after], against=after)
        return float(np.log(predicted.cost[0] / predicted.cost[1])), predicted.spread[0]

    def gain_left(self, winner: Config) -> float:
        pool = CandidatePool(self.study, 0)
        pool.update()
        smaller = offers.holds_less(self.study, pool.possible)
        others = [
            config for config, is_less in zip(pool.possible, smaller, strict=True) if not is_less
        ]
        others += [trial.config for trial in self.study.admitted()]
        return enough.gain_left(self.study, self.priors, winner, others, enough.RULED_OUT)

    def _why_stop(self, pool: CandidatePool) -> str:
        study = self.study
        # Without one trial there would be nothing to keep the time for.
        if study.searched < (2 if self._has_budget else enough.fewest_trials(study)):
            return ""
        if self._has_budget:
            return "" if self._has_time() else "to leave time for confirmation"
        best = self.ranked()[0]
        untried = pool.open
        if Costs.of(study).is_gain_large:  # then long shots aren't worth waiting for
            untried = enough.worth_trying(study, self.priors, untried)
        hope = enough.gain_left(study, self.priors, best.config, untried, enough.HOPE)
        is_settled = hope < enough.SMALL_GAIN
        if (is_settled and study.constraint_ratio(best) <= 1) or not self._has_time():
            return "as more isn't worth the wait"
        return ""

    def _try(self, config: Config, patience: float | None) -> Outcome:
        known = self._known()
        depth, anchor = Depth.WHOLE, None
        if probes.probes_pay(self.study):
            anchor = probes.anchor_for(self.study, config)
            depth = Depth.PROBE if anchor else Depth.BOTH
        outcome = outcome_with_retry(
            lambda: self.measure(config, give_up_after=patience, known=known, depth=depth)
        )
        return probes.scaled(outcome, anchor) if anchor else outcome

    def _retry_unsettled(self) -> None:
        failures = 0
        for trial in self.study.unsettled():
            if failures == MAX_FAILED_RETRIES or not self._has_time():
                return
            self.progress.stage(f"Trying trial {trial.number} again")
            outcome = self._try(trial.config, self._patience())
            if outcome.status in PASSING:
                failures += 1
                continue
            self._repository.save_exhaustion(0)  # what that fault ruled out is open again
            self._repository.add_trial(trial.config, outcome)
            self.tell_of_new_trials()

    def _has_time(self) -> bool:
        """For one more trial."""
        return self.deadline.left >= self.reserve()[0] + Costs.of(self.study).trial

    def _predict(self, trials: list[Trial]) -> Array:
        return surrogate_for(self.study, self.priors).costs(trials)

    def _own_trials(self) -> list[Trial]:
        return [trial for trial in self.study.trials if trial.machine_id == self.study.machine_id]

    def _time_again(self, trial: Trial) -> None:
        outcome = outcome_with_retry(lambda: self.measure(trial.config))
        if outcome.sample:
            self._repository.add_repeat(trial, outcome.sample)
        elif self.study.machine_id not in self.study.baseline_samples():
            raise baseline_failed(outcome.status, outcome.reason)

    def _patience(self) -> float | None:
        """The seconds past which a call can't be a winner's, at this machine's present pace."""
        study = self.study
        if not study.only_speed_counts:
            return None
        model, best = surrogate_for(study, self.priors, LATENCY), self.ranked()[0]
        expected = model.costs([best])[0] * model.pace(study.machine_id)
        seen = study.cost(best, LATENCY) * study.pace(study.machine_id)
        return max(float(HOPELESS * max(expected, seen) * (1 + 2 * model.noise)), MIN_PATIENCE)

    def _pace_is_in_doubt(self) -> bool:
        study = self.study
        timed = [r.after for r in study.repeats if not r.of and r.machine_id == study.machine_id]
        since = [t.outcome.status for t in self._own_trials() if t.number > max(timed, default=0)]
        # Trials that are given up tell nothing of the machine, which may be what is slow.
        return len(since) >= RETIME_EVERY or since[-3:] == [Status.TOO_SLOW] * 3

    def _leader_in_doubt(self) -> Trial | None:
        """A leading trial that deserves another sample, where noise hides which is the best."""
        study = self.study
        if (
            len(self._own_trials()) % REPEAT_EVERY
            or surrogate_for(study, self.priors).noise < NOISY
        ):
            return None
        repeated = [repeat.of for repeat in study.repeats]
        leaders = self.ranked()[:LEADERS]
        if Costs.of(study).is_gain_large:
            leaders = [trial for trial in leaders if trial is not study.trials[0]]
        return min(leaders, key=lambda trial: repeated.count(trial.number), default=None)

    def _headline(self) -> str:
        study = self.study
        best = study.admitted()[0]
        if study.constraint_ratio(best) > 1:
            return "Nothing keeps your limits so far"
        if best is study.trials[0]:
            return "Best so far: your settings"
        ratio = study.cost(study.trials[0]) / study.cost(best)
        return f"Best so far: trial {best.number}, {ratio:.2f}× in one timing"

    def _known(self) -> dict[str, int]:
        timed = (trial for trial in self.study.trials if trial.outcome.sample)
        return {configs.key(trial.outcome.effective): trial.number for trial in timed}

    def _examine_contenders(self, *, everyones: bool = False) -> None:
        """Each worker examines its own, or all would do the same work at once."""
        study = self.study
        timed = [t for t in study.trials if t.outcome.sample and study.constraint_ratio(t) <= 1]
        if not timed:
            return
        predicted, best, leader = self._predict(timed), math.inf, study.admitted()[0]
        for index in np.argsort(predicted):
            trial = timed[index]
            if predicted[index] >= best and study.cost(trial) >= study.cost(leader):
                continue
            ours = everyones or trial.machine_id == study.machine_id
            if ours:
                self.guard.examine(trial.config)
            if study.ruling(trial).may_win:
                best, leader = min(best, predicted[index]), study.admitted()[0]
