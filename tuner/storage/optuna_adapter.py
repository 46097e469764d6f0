"""One study's rows in Optuna's storage. No other file uses Optuna's private names."""

import warnings
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import optuna
import sqlalchemy
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, PartialFixedSampler, RandomSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner.core.metrics import Metric
from tuner.core.values import Config, Value
from tuner.storage.schema import PREFIX, Attribute
from tuner.storage.withholding import can_hold_text, whole, withheld

FAILURES = sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError
FrozenStudy: TypeAlias = optuna.study._frozen.FrozenStudy


@dataclass(frozen=True)
class StoredTrial:
    number: int
    values: Config  # of the knobs that vary
    stored: Any  # None until its outcome is saved
    worker: str | None
    is_running: bool


def distributions(choices: Mapping[str, Sequence[Value]]) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(values) for name, values in choices.items()}


def fixed_sampler(config: Config) -> BaseSampler:
    with warnings.catch_warnings(action="ignore"):
        return PartialFixedSampler(config, RandomSampler())


def own_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {n.removeprefix(PREFIX): value for n, value in stored.items() if n.startswith(PREFIX)}


def shown_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are meant for people. The tuner's own are pages of JSON."""
    return {name: value for name, value in stored.items() if not name.startswith(PREFIX)}


def is_half_made(storage: BaseStorage, study: FrozenStudy) -> bool:
    """True for what a tuner leaves when it is killed as it creates a study."""
    own = own_attributes(study.user_attrs)
    is_empty = not study.user_attrs and not storage.get_n_trials(study._study_id)
    return (is_empty or Attribute.RECORD in own) and Attribute.FORMAT not in own


class OptunaAdapter:
    def __init__(self, storage: BaseStorage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._id = storage.get_study_id_from_name(name)
        self._trial_ids: dict[int, int] = {}  # by number
        self._settled: set[int] = set()  # the numbers that have been given out for the last time
        self.forget_trials()
        self.read_attributes()

    @staticmethod
    def create(storage: BaseStorage, name: str, objective: Metric, record: object) -> None:
        with suppress(KeyError):
            optuna.delete_study(study_name=name, storage=storage)  # see is_half_made
        direction = StudyDirection.MAXIMIZE if objective.rising else StudyDirection.MINIMIZE
        study = optuna.create_study(storage=storage, study_name=name, direction=direction)
        study.set_user_attr(PREFIX + Attribute.RECORD, record)
        with warnings.catch_warnings(action="ignore"):
            study.set_metric_names([objective.unit])

    def read_attributes(self) -> None:
        self.attributes = self.stored_now()

    def stored_now(self) -> dict[str, Any]:
        shown = own_attributes(self._storage.get_study_user_attrs(self._id))
        return whole(shown, own_attributes(self._storage.get_study_system_attrs(self._id)))

    def get(self, name: str) -> Any:
        return self.attributes.get(name)

    def group(self, name: str) -> dict[str, Any]:
        """The attributes `name:…`. Each has a row of its own, which no other writer touches."""
        return group_of(self.attributes, name)

    def set(self, name: str, value: object) -> None:
        if value != self.get(name):
            self.store(name, value)
            self.attributes[name] = value

    def store(self, name: str, value: Any) -> None:
        """Fit for another thread, as is `stored_now`."""
        if can_hold_text(name):
            self._storage.set_study_system_attr(self._id, PREFIX + name, value)
            value = withheld(value)
        self._storage.set_study_user_attr(self._id, PREFIX + name, value)

    def forget_trials(self) -> None:
        """Optuna keeps finished trials in a cache, as it never changes one."""
        self.optuna = optuna.load_study(study_name=self._name, storage=self._storage)

    def changed_trials(self) -> list[StoredTrial]:
        """Those that are being timed, and once only, each that has got an outcome or was lost."""
        rows = []
        for frozen in self.optuna.get_trials(deepcopy=False):
            if frozen.number not in self._settled:
                rows.append(self._row(frozen))
        self._settled |= {row.number for row in rows if row.stored or not row.is_running}
        return rows

    def ask(
        self, sampler: BaseSampler, choices: Mapping[str, Sequence[Value]], worker: str
    ) -> tuple[int, Config]:
        self.optuna.sampler = sampler
        asked = self.optuna.ask(distributions(choices))
        asked.set_user_attr(PREFIX + Attribute.WORKER, worker)
        return asked.number, asked.params

    def save_trial(self, number: int, stored: object) -> None:
        self._storage.set_trial_user_attr(self._trial_ids[number], PREFIX + Attribute.TRIAL, stored)

    def fail(self, number: int) -> None:
        self._storage.set_trial_state_values(self._trial_ids[number], TrialState.FAIL)

    def shown(self, except_for: Container[int]) -> dict[int, dict[str, Any]]:
        """What people see of each trial that is finished, by its number."""
        return {
            frozen.number: shown_attributes(frozen.user_attrs)
            for frozen in self.optuna.get_trials(deepcopy=False)
            if frozen.number not in except_for and frozen.state.is_finished()
        }

    def show(
        self, number: int, attributes: Mapping[str, Any], value: float | None, *, pruned: bool
    ) -> None:
        trial_id = self._trial_ids[number]
        self._reopen(trial_id)
        for name, shown in attributes.items():
            self._storage.set_trial_user_attr(trial_id, name, shown)
        state = TrialState.PRUNED if pruned else TrialState.COMPLETE
        self._storage.set_trial_state_values(trial_id, state, None if value is None else [value])

    def _row(self, frozen: FrozenTrial) -> StoredTrial:
        self._trial_ids[frozen.number] = frozen._trial_id
        own = own_attributes(frozen.user_attrs)
        return StoredTrial(
            number=frozen.number,
            values=frozen.params,
            stored=own.get(Attribute.TRIAL),
            worker=own.get(Attribute.WORKER),
            is_running=frozen.state is TrialState.RUNNING,
        )

    def _reopen(self, trial_id: int) -> None:
        """Optuna has no call that changes a finished trial."""
        if isinstance(self._storage, RDBStorage):
            with self._storage.engine.begin() as connection:
                statement = "UPDATE trials SET state = 'RUNNING' WHERE trial_id = :id"
                connection.execute(sqlalchemy.text(statement), {"id": trial_id})
        else:
            self._storage.get_trial(trial_id).state = TrialState.RUNNING


def group_of(attributes: Mapping[str, Any], name: str) -> dict[str, Any]:
    start = f"{name}:"
    return {n.removeprefix(start): v for n, v in attributes.items() if v and n.startswith(start)}
