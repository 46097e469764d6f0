"""One stored study, which any number of workers may have open."""

import functools
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Concatenate, ParamSpec, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner.core.config import Config
from tuner.core.decision import Decision, Verdict
from tuner.core.errors import BadInput, TunerError
from tuner.core.evidence import Evidence, Limits
from tuner.core.metrics import OBJECTIVES
from tuner.core.outcome import Outcome, Sample, Status, Trial
from tuner.study.board import Board
from tuner.study.crew import Crew
from tuner.study.ledger import Ledger
from tuner.study.merging import merged
from tuner.study.records import Recipe, Record, Repeat, Texts
from tuner.study.schema import FORMAT, PREFIX, dump, load
from tuner.study.standing import Standing
from tuner.study.turns import Turns

FORMAT_KEY, UPDATED_KEY = f"{PREFIX}format", f"{PREFIX}updated"
_RECORD, _TRIAL, _OWNER = f"{PREFIX}record", f"{PREFIX}trial", f"{PREFIX}worker"

P = ParamSpec("P")
T = TypeVar("T")


def _in_turn(method: Callable[Concatenate["Study", P], T]) -> Callable[Concatenate["Study", P], T]:
    """It runs while no other worker writes, on all that they have written."""

    @functools.wraps(method)
    def run(study: "Study", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        def read_first() -> T:
            study._read()
            return method(study, *arguments, **keywords)

        within = study._turns.held
        return method(study, *arguments, **keywords) if within else study._turns.take(read_first)

    return run


class Study(Standing):
    def __init__(self, storage: BaseStorage, name: str, turns: Turns | None = None) -> None:
        self.name, self._turns = name, turns or Turns()
        self._ledger = ledger = Ledger(storage, name)
        if (stored := ledger.get("format") or FORMAT) > FORMAT:
            raise TunerError(
                f"The study {name} has format {stored}, and this tuner reads up to {FORMAT}. "
                "Upgrade ollama-tuner."
            )
        record = load(Record, ledger.get("record"))
        super().__init__(record, Evidence(record.space.baseline))
        self.crew, self._board = Crew(ledger), Board(ledger, self)
        self._evidence_read, self._repeats_read = dump(self.evidence), set[str]()
        self._running: list[FrozenTrial] = []
        self.abandoned: list[Config] = []  # of trials whose worker died or was stopped
        self._read()
        self.seat = self.trials[0].seat if self.trials else ""

    @classmethod
    def create(
        cls,
        storage: BaseStorage,
        name: str,
        record: Record,
        baseline: Outcome,
        seat: str = "",
        recipe: Recipe | None = None,
        turns: Turns | None = None,
    ) -> "Study":
        """Where there is a turn to take, call this within it."""
        with suppress(KeyError):
            optuna.delete_study(study_name=name, storage=storage)  # see is_unfinished
        objective = OBJECTIVES[record.objective]
        direction = StudyDirection.MAXIMIZE if objective.rising else StudyDirection.MINIMIZE
        study = optuna.create_study(storage=storage, study_name=name, direction=direction)
        study.set_user_attr(_RECORD, dump(record))
        with warnings.catch_warnings(action="ignore"):
            study.set_metric_names([objective.unit])
        created = cls(storage, name, turns)
        created.seat = seat
        created.append(record.space.baseline, baseline, searched=True)
        if recipe:
            created.save_recipe(str(record.own["quantization"]), recipe)
        created._ledger.set("format", FORMAT)
        return created

    @staticmethod
    def is_unfinished(study: optuna.study._frozen.FrozenStudy, trials: int) -> bool:
        """True for what a tuner leaves when it is killed in the middle of `create`."""
        begun = _RECORD in study.user_attrs or not (study.user_attrs or trials)
        return begun and FORMAT_KEY not in study.user_attrs

    @property
    def optuna(self) -> optuna.Study:
        return self._ledger.optuna

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {name: CategoricalDistribution(v) for name, v in self.space.parameters().items()}

    @property
    def running(self) -> list[Config]:
        """What other workers are timing."""
        return [self.space.baseline | frozen.params for frozen in self._running]

    @_in_turn
    def resume(self, limits: Limits, blind: str) -> None:
        """Take up the study under these limits, or join those who work on it."""
        evidence, together = self.evidence, bool(self.crew.others())
        if together and limits != evidence.limits:
            raise BadInput(
                f"Other workers run {self.name} with {evidence.limits}, and this has {limits}. "
                "Give all workers the same options."
            )
        if limits != evidence.limits:
            self.decision = None
        if limits.check != evidence.limits.check:
            evidence.checks = {}
        if limits.requirements != evidence.limits.requirements:
            failures = evidence.failures.items()
            evidence.failures = {k: why for k, why in failures if why[0] is not Status.OVER_LIMIT}
        if not together:
            evidence.limits, evidence.blind, evidence.unmeasurable = limits, blind, {}
        self.crew.beat()
        self.catch_up()
        self.save_evidence()

    @_in_turn
    def catch_up(self) -> None:
        """Read what the others have done, and free the trials that no one is timing any more."""
        self.crew.forget_the_dead()
        alive = self.crew.others()
        if lost := [f for f in self._running if f.user_attrs.get(_OWNER) not in alive]:
            for frozen in lost:
                self._ledger.finish(frozen._trial_id, TrialState.FAIL)
            self._read()
        self._board.settle(unfinished_only=True)

    @_in_turn
    def ask(self, sampler: BaseSampler, may_go_on: Callable[[], bool]) -> tuple[int, Config] | None:
        """A trial's number and configuration. `may_go_on` decides on the study as it is now."""
        self.catch_up()
        return self._begin(sampler) if may_go_on() else None

    @_in_turn
    def tell(self, number: int, outcome: Outcome, *, searched: bool = True) -> Trial | None:
        """None if this worker was taken for dead meanwhile, and its trial given to another."""
        if frozen := next((f for f in self._running if f.number == number), None):
            trial = Trial(number, self.space.baseline | frozen.params, outcome, searched, self.seat)
            self._ledger.note(frozen._trial_id, {_TRIAL: dump(trial)})  # from here on it counts
            self._read()
        self._board.settle(unfinished_only=True)
        self._ledger.set("updated", datetime.now(UTC).isoformat())
        return next((trial for trial in self.trials if trial.number == number), None)

    @_in_turn
    def append(self, config: Config, outcome: Outcome, *, searched: bool = False) -> Trial:
        for trial in self.trials:
            if trial.config == config and trial.outcome.sample == outcome.sample:
                return trial
        with warnings.catch_warnings(action="ignore"):
            values = {name: config[name] for name in self.distributions}
            sampler = optuna.samplers.PartialFixedSampler(values, optuna.samplers.RandomSampler())
        added = self.tell(self._begin(sampler)[0], outcome, searched=searched)
        assert added
        return added

    def add_repeat(self, trial: Trial, sample: Sample) -> None:
        repeat = Repeat(self.trials[-1].number, trial.number, sample, self.seat)
        self._set(f"repeat:{len(self.repeats):06d}-{uuid.uuid4().hex[:6]}", dump(repeat))

    @_in_turn
    def save_evidence(self) -> None:
        self._ledger.set("evidence", stored := dump(self.evidence))
        self._evidence_read = stored
        self._reconsider()
        self._board.settle()
        decision = self.decision
        if decision and self.evidence.refusal(self.trial(decision.winner).config):
            self.decision = None
        self._ledger.set("updated", datetime.now(UTC).isoformat())

    @_in_turn
    def lead(self, conclusions: int) -> bool:
        """Become the one worker that confirms, unless another is, or has concluded since."""
        if self._ledger.get("leader") in self.crew.others() or self.conclusions != conclusions:
            return False
        self._ledger.set("leader", self.crew.me)
        return True

    @property
    def conclusions(self) -> int:
        """How often a leader has decided and written the files."""
        return int(self._ledger.get("conclusions") or 0)

    @conclusions.setter
    def conclusions(self, count: int) -> None:
        self._set("conclusions", count)

    @property
    def updated(self) -> datetime:
        return datetime.fromisoformat(self._ledger.get("updated"))

    @property
    def decision(self) -> Decision | None:
        stored = self._ledger.get("decision")
        return load(Decision, stored) if stored else None

    @decision.setter
    def decision(self, decision: Decision | None) -> None:
        self._set("decision", decision and dump(decision) | {"searched": self.searched})

    @property
    def decision_is_current(self) -> bool:
        """False where there is none, it is unconfirmed, or trials have been added since."""
        verdict = (self._ledger.get("decision") or {}).get("verdict")
        return self.decided_at == self.searched and verdict != Verdict.UNCONFIRMED

    @property
    def decided_at(self) -> int:
        """The trials that the search had when the decision was made, or 0 without one."""
        return int((self._ledger.get("decision") or {}).get("searched", 0))

    @property
    def spent_within(self) -> int:
        """The budget under which the search ran out of configurations, if it has."""
        return int(self._ledger.get("spent within") or 0)

    @spent_within.setter
    def spent_within(self, trials: int) -> None:
        self._set("spent within", trials)

    @property
    def texts(self) -> Texts | None:
        return load(Texts, stored) if (stored := self._ledger.get("texts")) else None

    @texts.setter
    def texts(self, texts: Texts) -> None:
        self._set("texts", dump(texts))

    @property
    def out(self) -> str:
        """The folder that holds the winner's files."""
        return str(self._ledger.get("out") or "")

    @out.setter
    def out(self, folder: str) -> None:
        self._set("out", folder)

    def recipe(self, quantization: str) -> Recipe | None:
        stored = self._ledger.get(f"recipe:{quantization}")
        return load(Recipe, stored) if stored else None

    def save_recipe(self, quantization: str, recipe: Recipe) -> None:
        if recipe != self.recipe(quantization):
            self._set(f"recipe:{quantization}", dump(recipe))

    @_in_turn
    def with_optuna(self, write: Callable[[Any], object]) -> None:
        write(self.optuna)

    @_in_turn
    def _set(self, name: str, value: object) -> None:
        self._ledger.set(name, value)
        self._read_repeats()

    def _begin(self, sampler: BaseSampler) -> tuple[int, Config]:
        self.optuna.sampler = sampler
        asked = self.optuna.ask(self.distributions)
        asked.set_user_attr(_OWNER, self.crew.me)
        self._read()
        return asked.number, self.space.baseline | asked.params

    def _read(self) -> None:
        self._ledger.read_attributes()
        self._read_repeats()
        known = {trial.number: trial for trial in self.trials}
        ruled_anew = self._read_evidence()
        if ruled_anew:
            self._ledger.forget_trials()
        self._running, self.abandoned = [], []
        for frozen in self._ledger.trials():
            if _TRIAL in frozen.user_attrs:
                if ruled_anew or frozen.number not in known:
                    trial = known.get(frozen.number) or load(Trial, frozen.user_attrs[_TRIAL])
                    known[frozen.number] = self._board.as_shown(trial, frozen)
            elif frozen.state is TrialState.RUNNING:
                self._running.append(frozen)
            elif _OWNER in frozen.user_attrs:
                self.abandoned.append(self.space.baseline | frozen.params)
        self.trials[:] = [known[number] for number in sorted(known)]

    def _read_evidence(self) -> bool:
        """True if another has added to it. It changes in place, since the guard holds it."""
        stored = self._ledger.get("evidence")
        if not stored or stored == self._evidence_read:
            return False
        stored = dump(load(Evidence, stored))  # with the defaults of fields that are newer
        if stored == self._evidence_read:
            return False
        both = merged(stored, self._evidence_read, dump(self.evidence))
        vars(self.evidence).update(vars(load(Evidence, both)))
        self._evidence_read = stored
        self._reconsider()
        return True

    def _read_repeats(self) -> None:
        stored = self._ledger.group("repeat")
        for name in sorted(stored.keys() - self._repeats_read):
            self.repeats.append(load(Repeat, stored[name]))
            self._repeats_read.add(name)
