"""Who does what among a study's workers. A worker that is alone simply does it all."""

from collections.abc import Callable

from optuna.samplers import BaseSampler

from tuner.core.errors import BadInput
from tuner.core.values import Config
from tuner.storage.heartbeats import Heartbeats
from tuner.storage.repository import Repository
from tuner.storage.schema import Attribute
from tuner.study.evidence import Limits
from tuner.study.offers import accepted_offer


class Coordinator:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.study = repository.study
        self.heartbeats = Heartbeats(repository.adapter)
        self._adapter = repository.adapter

    def join(self, limits: Limits, drift_unavailable: str) -> bool:
        """Take up the study under these limits, or join those who work on it.

        Returns whether the limits accept an offer, which is then the winner.
        """
        return self.repository.exclusively(lambda: self._join(limits, drift_unavailable))

    def catch_up(self) -> None:
        """Read what the others have done, and free the trials that no one is timing any more."""
        self.repository.exclusively(self._catch_up)

    def ask(self, sampler: BaseSampler, may_go_on: Callable[[], bool]) -> tuple[int, Config] | None:
        """A trial's number and configuration. `may_go_on` decides on the study as it is now."""

        def work() -> tuple[int, Config] | None:
            self._catch_up()
            return self.repository.begin_trial(sampler, self.heartbeats.me) if may_go_on() else None

        return self.repository.exclusively(work)

    def lead(self, conclusions: int) -> bool:
        """Become the one worker that confirms, unless another is, or has concluded since."""

        def work() -> bool:
            is_taken = self._adapter.get(Attribute.LEADER) in self.heartbeats.others()
            if is_taken or self.conclusions != conclusions:
                return False
            self._adapter.set(Attribute.LEADER, self.heartbeats.me)
            return True

        return self.repository.exclusively(work)

    @property
    def conclusions(self) -> int:
        """How often a leader has decided and written the files."""
        return int(self._adapter.get(Attribute.CONCLUSIONS) or 0)

    def conclude(self, conclusions: int) -> None:
        self.repository.exclusively(lambda: self._adapter.set(Attribute.CONCLUSIONS, conclusions))

    def _join(self, limits: Limits, drift_unavailable: str) -> bool:
        evidence, accepted = self.study.evidence, accepted_offer(self.study, limits)
        together = bool(self.heartbeats.others())
        if limits != evidence.limits:
            if together:
                raise BadInput(
                    f"Other workers run {self.study.name} with {evidence.limits}, and this has "
                    f"{limits}. Give all workers the same options."
                )
            self.repository.save_decision(None)
        if not together:
            if evidence.setbacks():
                self.repository.outdate_decision()
            evidence.begin_run(limits, drift_unavailable)
        self.heartbeats.beat()
        self._catch_up()
        self.repository.save_evidence()
        if accepted:
            self.repository.save_decision(accepted)
        return bool(accepted)

    def _catch_up(self) -> None:
        self.heartbeats.forget_the_dead()
        self.repository.abandon_trials(except_of=self.heartbeats.others())
