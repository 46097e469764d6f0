"""The search: choose a configuration, time it, and measure its drift if it leads."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tuner.core.metrics import LATENCY
from tuner.core.outcome import Depth, Measure, Outcome, Status, Trial
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.measure.calibration import baseline_failed
from tuner.quality.guard import Guard
from tuner.search import probes, ranking
from tuner.search.candidate_pool import CandidatePool
from tuner.search.points import STALL
from tuner.search.samplers import SAMPLERS, Situation, next_seed
from tuner.search.surrogate import Surrogates
from tuner.search.trial_lines import describe_trial
from tuner.storage.repository import Repository
from tuner.study.budget import Budget
from tuner.study.observations import SearchEnded
from tuner.study.records import Repeat

HOPELESS = 1.3  # A trial is given up at this many times the best, and twice the noise on top.
MIN_PATIENCE = 1.0  # Giving up costs a restart, and a hiccup can double a call of fewer seconds.
_POLL_SECONDS = 0.5


@dataclass
class Search:
    repository: Repository
    measure: Measure
    guard: Guard
    surrogates: Surrogates
    budget: Budget
    progress: Progress = field(default_factory=Progress)
    seed: int = 0

    def __post_init__(self) -> None:
        self.study = study = self.repository.study
        # A resumed study, or another worker, would otherwise draw the same numbers.
        here = self.repository.machine_id
        worker = "" if here == study.trials[0].machine_id else here
        self.random = random.Random(f"{self.seed} {len(study.measurements)} {worker}")
        self.pool = CandidatePool(study, self.random.getrandbits(32))
        self.extra_trials = 0
        self._told = {trial.number for trial in study.trials}

    def run(self, sampler: str = "guided", hints: Sequence[Config] = ()) -> None:
        """It ends when the budget is spent, or when no trial is worth its time."""
        study, budget, repository = self.study, self.budget, self.repository
        self.extra_trials = 0
        if not self._catch_up():
            return
        self._time_baseline_here()
        for trial in study.unsettled() if not repository.running else ():
            self.try_once(trial.config)
        now = Situation(repository, self.surrogates, self.pool, self.random, budget)
        while self._catch_up() and study.searched < budget.most_trials and budget.allows_trial():
            self.pool.update(list(repository.running.values()))
            config = None
            if study.searched + len(repository.running) < budget.most_trials:
                config = next(self._first(hints), None) or SAMPLERS[sampler](now)
            if config:
                left = budget.expected_seconds(workers=1 + len(repository.running))
                self.progress.stage(self._headline(), study.searched, budget.trials, left)
                self._trial(config, budget.most_trials)
            elif repository.running:
                self.progress.stage("Waiting for the last trials of the others")
                time.sleep(budget.deadline.cap(_POLL_SECONDS))
            else:
                break
        # A search that --timeout has cut short goes on in the next run.
        is_whole = budget.is_given and budget.allows_trial()
        repository.add(SearchEnded(budget.most_trials if is_whole else study.searched))

    def try_once(self, config: Config) -> Trial:
        """This trial is outside the budget."""
        trial = self._trial(config, None)
        self.extra_trials += 1
        assert trial
        return trial

    def examine_leaders(self, *, everyones: bool = True) -> None:
        """Drift takes long to measure, so it waits until a trial is likely to be the best.

        Each worker examines its own as it searches, or all would do the same work at once.
        """
        study, here = self.study, self.repository.machine_id
        rivals = [*study.contenders(), *study.with_status(Status.SMALLER_CONTEXT)]
        for trial in ranking.ranked(self.surrogates, rivals):
            if study.ruling(trial).may_win:
                return
            best = ranking.leader(self.surrogates)
            is_ahead = ranking.is_ahead(self.surrogates, trial.config, best.config)
            if (is_ahead or study.constraint_ratio(best) > 1) and (
                everyones or trial.machine_id == here
            ):
                self.guard.examine(trial.config)

    def tell_of_new_trials(self) -> None:
        for trial in self.study.trials:
            if trial.number not in self._told:
                self._told.add(trial.number)
                self.progress.note(describe_trial(self.study, trial))

    def _catch_up(self) -> bool:
        """False where an earlier run or another worker has ended the search."""
        self.repository.refresh()
        self.tell_of_new_trials()
        budget = self.budget
        return self.study.search_ended_within < (budget.most_trials if budget.is_given else 1)

    def _first(self, hints: Sequence[Config]) -> Iterator[Config]:
        """These come before a sampler's choice."""
        study, space = self.study, self.study.space
        # The cures are tried all at once, and each alone only where they fail together.
        wanted = [space.cures]
        together = space.choice_for(space.cures)
        if not together or (study.measurements_of(together) and not study.timed_trial(together)):
            wanted = [dict([cure]) for cure in space.cures.items()]
        yield from filter(self.pool.holds, filter(None, map(space.choice_for, [*wanted, *hints])))
        profile, first, best = study.record.profile, study.trials[0], study.admitted()[0]
        # If the run's first call and a trial were both far quicker, the baseline may have stalled.
        quicker = max(profile.call_seconds * profile.clients, best.seconds)
        if len(study.measurements_of(space.baseline)) == 1 and first.seconds > STALL * quicker:
            yield space.baseline

    def _trial(self, config: Config, most: int | None) -> Trial | None:
        seed = next_seed(self.study, config)

        measure = partial(self._outcome, config, seed)
        trial = self.repository.run_trial(
            config, measure, seed=seed, searched=bool(most), most=most
        )
        self.examine_leaders(everyones=False)
        self.tell_of_new_trials()
        return trial

    def _outcome(self, config: Config, seed: int) -> Outcome:
        study = self.study
        depth, anchor = Depth.WHOLE, None
        if probes.probes_pay(study):
            anchor = probes.anchor_for(study, config)
            depth = Depth.PROBE if anchor else Depth.BOTH
        known = {configs.key(each.outcome.effective): each.number for each in study.timed_trials()}
        outcome = self.measure(
            config,
            give_up_after=self._patience(config),
            known=None if study.timed_trial(config) else known,
            depth=depth,
            seed=seed,
        )
        return probes.scaled(outcome, anchor) if anchor else outcome

    def _patience(self, config: Config) -> float | None:
        """The seconds past which a call can't be a winner's, at this machine's present pace."""
        study, here = self.study, self.repository.machine_id
        best = ranking.leader(self.surrogates)
        if not study.only_speed_counts or config in (best.config, study.space.baseline):
            return None
        model = self.surrogates(LATENCY)
        expected = model.predict([best.config]).cost[0] * model.pace(here)
        return max(float(HOPELESS * expected * (1 + 2 * model.noise)), MIN_PATIENCE)

    def _time_baseline_here(self) -> None:
        """This shows the pace of a machine that joins the study."""
        study, here = self.study, self.repository.machine_id
        first = study.trials[0]
        assert first.outcome.sample
        if here not in study.baseline_samples() and not first.outcome.sample.cut_off:
            outcome = self.measure(first.config)
            if not outcome.sample:
                raise baseline_failed(outcome.status, outcome.reason)
            self.repository.add(Repeat(first.number, outcome.sample, here))

    def _headline(self) -> str:
        best = ranking.leader(self.surrogates)
        if self.study.constraint_ratio(best) > 1:
            return "Nothing keeps your limits so far"
        return f"Best so far: {f'trial {best.number}' if best.number else 'your settings'}"
