"""Reading one study from its database, and writing to it. Many workers may have it open."""

import functools
import uuid
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Concatenate, ParamSpec, TypeVar

import optuna
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage

from tuner.core.decision import Decision
from tuner.core.errors import TunerError
from tuner.core.metrics import OBJECTIVES
from tuner.core.outcome import Outcome, Sample, Trial
from tuner.core.values import Config
from tuner.storage.dashboard_sync import DashboardSync
from tuner.storage.merging import merged
from tuner.storage.optuna_adapter import OptunaAdapter, StoredTrial, fixed_sampler
from tuner.storage.schema import FORMAT, Attribute, dump, load
from tuner.storage.upgrades import upgraded_evidence, upgraded_trial
from tuner.storage.write_lock import WriteLock
from tuner.study.eligibility import rule_on_config
from tuner.study.evidence import Evidence
from tuner.study.records import ModelSource, Record, Repeat, Texts
from tuner.study.study import Study

P = ParamSpec("P")
T = TypeVar("T")


def _locked(
    method: Callable[Concatenate["Repository", P], T],
) -> Callable[Concatenate["Repository", P], T]:
    @functools.wraps(method)
    def run(repository: "Repository", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return repository.exclusively(lambda: method(repository, *arguments, **keywords))

    return run


class Repository:
    """Keeps `study` up to date with what it reads and writes."""

    def __init__(
        self, storage: BaseStorage, name: str, write_lock: WriteLock | None = None
    ) -> None:
        self.adapter = OptunaAdapter(storage, name)
        if (stored := self.adapter.get(Attribute.FORMAT) or FORMAT) > FORMAT:
            raise TunerError(
                f"The study {name} has format {stored}, and this tuner reads up to {FORMAT}. "
                "Upgrade ollama-tuner."
            )
        self.study = Study(name, load(Record, self.adapter.get(Attribute.RECORD)))
        self._write_lock = write_lock or WriteLock()
        self._dashboard = DashboardSync(self.adapter, self.study)
        self._running: list[StoredTrial] = []
        self._parsed: dict[str, Any] = {}  # each attribute, as it was when it was last parsed
        self._stored_evidence = Evidence(self.study.space.baseline)
        self._read()
        if self.study.trials:
            self.study.machine_id = self.study.trials[0].machine_id

    @classmethod
    def create(
        cls,
        storage: BaseStorage,
        name: str,
        record: Record,
        baseline: Outcome,
        machine_id: str = "",
        model_source: ModelSource | None = None,
        write_lock: WriteLock | None = None,
    ) -> "Repository":
        """Where workers share the database, call this while holding its lock."""
        OptunaAdapter.create(storage, name, OBJECTIVES[record.objective], dump(record))
        created = cls(storage, name, write_lock)
        created.study.machine_id = machine_id
        created.add_trial(record.space.baseline, baseline, searched=True)
        if model_source:
            created.save_model_source(str(record.own["quantization"]), model_source)
        created.adapter.set(Attribute.FORMAT, FORMAT)  # last, as it marks the study as whole
        return created

    def exclusively(self, work: Callable[[], T]) -> T:
        """Run it while no other worker writes, on all that they have written."""
        if self._write_lock.held:
            return work()

        def read_first() -> T:
            self._read()
            return work()

        return self._write_lock.take(read_first)

    @_locked
    def begin_trial(self, sampler: BaseSampler, worker: str = "") -> tuple[int, Config]:
        number, values = self.adapter.ask(sampler, self.study.space.parameters(), worker)
        self._read_trials()
        return number, self.study.space.baseline | values

    @_locked
    def finish_trial(self, number: int, outcome: Outcome, *, searched: bool = True) -> None:
        """Does nothing if this worker was taken for dead, and its trial given to another."""
        study = self.study
        for row in self._running:
            if row.number == number:
                config = study.space.baseline | row.values
                trial = Trial(number, config, outcome, searched, study.machine_id)
                self.adapter.save_trial(number, dump(trial))  # from here on it counts
                self._read_trials()
        self._dashboard.show_new_trials()
        self._touch()

    @_locked
    def add_trial(self, config: Config, outcome: Outcome, *, searched: bool = False) -> Trial:
        """One that was measured without being asked for."""
        for trial in self.study.trials:
            if (trial.config, trial.outcome) == (config, outcome):
                return trial  # the connection was lost, and this is the second attempt
        if outcome.sample:
            self.outdate_decision()
        number, _ = self.begin_trial(fixed_sampler(config))
        self.finish_trial(number, outcome, searched=searched)
        return self.study.trial(number)

    @_locked
    def abandon_trials(self, except_of: Collection[str]) -> None:
        """Free the trials that none of these workers is timing."""
        lost = [row for row in self._running if row.worker not in except_of]
        for row in lost:
            self.adapter.fail(row.number)
        if lost:
            self._read_trials()
        self._dashboard.show_new_trials()

    def add_repeat(self, trial: Trial, sample: Sample) -> None:
        study = self.study
        repeat = Repeat(study.trials[-1].number, trial.number, sample, study.machine_id)
        member = f"{len(study.repeats):06d}-{uuid.uuid4().hex[:6]}"
        self._save(f"{Attribute.REPEAT}:{member}", repeat)

    @_locked
    def save_evidence(self) -> None:
        study = self.study
        if study.last_decision and self._admits_more_than(self._stored_evidence):
            self.outdate_decision()
        self.adapter.set(Attribute.EVIDENCE, stored := dump(study.evidence))
        self._parsed[Attribute.EVIDENCE] = stored
        self._stored_evidence = load(Evidence, stored)
        study.revision += 1
        self._dashboard.show_all_trials()
        self._touch()

    @_locked
    def save_decision(self, decision: Decision | None) -> None:
        self._save(Attribute.DECISION, decision and replace(decision, searched=self.study.searched))

    @_locked
    def outdate_decision(self) -> None:
        """It was made without something that is known now."""
        if decision := self.study.last_decision:
            self._save(Attribute.DECISION, replace(decision, searched=0))

    def save_exhaustion(self, budget: int) -> None:
        """With 0 where there is something to try again."""
        self._save(Attribute.EXHAUSTED_WITHIN, budget or None)

    def save_model_source(self, variant: str, model_source: ModelSource) -> None:
        if model_source != self.study.model_sources.get(variant):
            self._save(f"{Attribute.MODEL_SOURCE}:{variant}", model_source)

    def save_texts(self, texts: Texts) -> None:
        self._save(Attribute.TEXTS, texts)

    def save_out(self, folder: str) -> None:
        self._save(Attribute.OUT, folder)

    @_locked
    def with_optuna(self, write: Callable[[optuna.Study], object]) -> None:
        write(self.adapter.optuna)

    @_locked
    def _save(self, name: str, value: object) -> None:
        self.adapter.set(name, dump(value))
        self._parse_attributes()

    def _touch(self) -> None:
        self._save(Attribute.UPDATED, datetime.now(UTC).isoformat())

    def _admits_more_than(self, earlier: Evidence) -> bool:
        return any(
            rule_on_config(trial.config, self.study.evidence).may_win
            and not rule_on_config(trial.config, earlier).may_win
            for trial in self.study.trials
        )

    def _read(self) -> None:
        self.adapter.read_attributes()
        self._parse_attributes()
        self._read_trials()

    def _parse_attributes(self) -> None:
        for name, stored in sorted(self.adapter.attributes.items()):
            if stored != self._parsed.get(name):
                self._parse(name, stored)
                self._parsed[name] = stored

    def _parse(self, name: str, stored: Any) -> None:
        study = self.study
        group, _, member = name.partition(":")
        match group:
            case Attribute.EVIDENCE:
                self._take_up(
                    upgraded_evidence(load(Evidence, stored), study.record.profile.embeds)
                )
            case Attribute.DECISION:
                study.last_decision = load(Decision, stored) if stored else None
            case Attribute.REPEAT:
                study.repeats.append(load(Repeat, stored))
            case Attribute.MODEL_SOURCE:
                study.model_sources[member] = load(ModelSource, stored)
            case Attribute.TEXTS:
                study.texts = load(Texts, stored)
            case Attribute.EXHAUSTED_WITHIN:
                study.exhausted_within = int(stored or 0)
            case Attribute.OUT:
                study.out = str(stored)
            case Attribute.UPDATED:
                study.updated = datetime.fromisoformat(stored)

    def _take_up(self, theirs: Evidence) -> None:
        """Another worker's evidence. Ours changes in place, since the guard holds it."""
        both = merged(theirs, self._stored_evidence, self.study.evidence)
        vars(self.study.evidence).update(vars(both))
        self._stored_evidence = theirs
        self.study.revision += 1
        self._dashboard.forget()  # that worker has changed what the dashboard shows

    def _read_trials(self) -> None:
        study = self.study
        rows = self.adapter.changed_trials()
        if finished := [upgraded_trial(load(Trial, row.stored)) for row in rows if row.stored]:
            study.trials.extend(finished)
            study.trials.sort(key=lambda trial: trial.number)
        unfinished = [row for row in rows if not row.stored]
        self._running = [row for row in unfinished if row.is_running]
        study.running = [study.space.baseline | row.values for row in self._running]
        for row in unfinished:
            if row.worker and not row.is_running:
                study.abandoned.append(study.space.baseline | row.values)
