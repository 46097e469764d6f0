"""Search and confirmation, on anything that can measure: a server, a recording or a simulation."""

from dataclasses import replace

from tuner.confirm.confirmation import Confirmation, Terms
from tuner.confirm.planning import time_needed, time_to_keep
from tuner.core.deadline import Deadline
from tuner.core.decision import Decision, Verdict
from tuner.core.outcome import Measure
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.quality.guard import Guard
from tuner.search.candidate_pool import CandidatePool
from tuner.search.enough import SMALL_GAIN
from tuner.search.offers import best_with_less_context
from tuner.search.priors import Priors
from tuner.search.search import Search
from tuner.storage.coordinator import Coordinator
from tuner.study.eligibility import rule_on_config
from tuner.study.evidence import Limits


class Tuning:
    def __init__(
        self,
        coordinator: Coordinator,
        measure: Measure,
        guard: Guard,
        priors: Priors,
        deadline: Deadline,
        progress: Progress,
    ) -> None:
        self.study = study = coordinator.study
        self.repository = coordinator.repository
        self._coordinator = coordinator
        self.has_accepted_offer = False
        self._shut_out: list[Config] = []  # those that couldn't win, or run, during a search

        def reserve() -> tuple[float, float]:
            return time_to_keep(study, deadline.seconds), time_needed(study)[1]

        self.search = Search(coordinator, measure, guard, priors, deadline, progress, reserve)

    def begin(self, limits: Limits, drift_unavailable: str = "") -> None:
        """`drift_unavailable` says why this server can't show drift, if it can't."""
        study = self.study
        tried = [trial.config for trial in study.trials]
        self._shut_out = [c for c in tried if rule_on_config(c, study.evidence).is_refusal]
        self._shut_out += [trial.config for trial in study.unsettled()]
        self.has_accepted_offer = self._coordinator.join(limits, drift_unavailable)

    def decide(self, seed: int = 0) -> Decision:
        """Once the search is over."""
        self._shut_out += [trial.config for trial in self.study.unsettled()]
        self.search.give_second_chances()
        self.search.examine_all()
        decision = self._confirm(seed)
        if decision.verdict is Verdict.NO_GAIN and self.study.unexamined_leaders():
            # The trials that were ahead of these have dropped out.
            self.search.examine_all()
            decision = self._confirm(seed)
        if decision.verdict not in (Verdict.FASTER, Verdict.NO_GAIN):
            return decision
        left = self.search.gain_left(self.study.trial(decision.winner).config)
        return replace(decision, gain_left=max(left, SMALL_GAIN))

    def confirm(self, ranked: list[Config], seed: int, terms: Terms | None = None) -> Decision:
        search = self.search
        confirmation = Confirmation(
            self.repository,
            search.measure,
            search.guard,
            search.deadline,
            search.progress,
            seed,
            terms,
        )
        return confirmation.decide(ranked, search.expected_gain)

    def _confirm(self, seed: int) -> Decision:
        ranked = self._with_newly_admitted([trial.config for trial in self.search.ranked()])
        return self.confirm(self._with_whole_context(ranked), seed)

    def _with_whole_context(self, ranked: list[Config]) -> list[Config]:
        """The best changes may have been tried only with a smaller context, and not need it."""
        search, space = self.search, self.study.space
        if not (smaller := best_with_less_context(self.study, search.priors)):
            return ranked
        whole = space.choice_for(smaller | {"num_ctx": space.baseline["num_ctx"]})
        pool = CandidatePool(self.study, 0)
        if not (whole and pool.update() and pool.holds(whole)):
            return ranked
        return [whole, *ranked] if search.expected_gain(ranked[0], whole)[0] > 0 else ranked

    def _with_newly_admitted(self, ranked: list[Config]) -> list[Config]:
        """The search drops a lossy change once it is refused, so it may never have met the best."""
        study = self.study
        admitted = [config for config in ranked if config in self._shut_out]
        others = [config for config in ranked if config not in self._shut_out]
        if not admitted or not others:
            return ranked
        crossed = study.space.choice_for(others[0] | study.evidence.lossy(admitted[0]))
        tried = [trial.config for trial in study.trials]
        if crossed and study.space.can_run(crossed) and crossed not in tried:
            return [crossed, *ranked]
        return ranked
