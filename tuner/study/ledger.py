"""One study's rows in Optuna's storage."""

from collections.abc import Mapping
from typing import Any

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from tuner.study.schema import PREFIX

FAILURES = sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError


class Ledger:
    def __init__(self, storage: BaseStorage, name: str) -> None:
        self._storage, self._name = storage, name
        self._id = storage.get_study_id_from_name(name)
        self.forget_trials()
        self.read_attributes()

    def forget_trials(self) -> None:
        """Optuna keeps finished trials in a cache, as it never changes one."""
        self.optuna = optuna.load_study(study_name=self._name, storage=self._storage)

    def read_attributes(self) -> None:
        self._attributes = self.stored_now()

    def stored_now(self) -> dict[str, Any]:
        stored = self._storage.get_study_user_attrs(self._id)
        return {n.removeprefix(PREFIX): v for n, v in stored.items() if n.startswith(PREFIX)}

    def get(self, name: str) -> Any:
        return self._attributes.get(name)

    def group(self, name: str) -> dict[str, Any]:
        """The attributes `name:…`. Each has a row of its own, which no other writer touches."""
        return group_of(self._attributes, name)

    def set(self, name: str, value: object) -> None:
        if value != self.get(name):
            self.store(name, value)
            self._attributes[name] = value

    def store(self, name: str, value: object) -> None:
        """Fit for another thread, as is `stored_now`."""
        self._storage.set_study_user_attr(self._id, PREFIX + name, value)

    def trials(self) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False)

    def note(self, trial_id: int, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            self._storage.set_trial_user_attr(trial_id, name, value)

    def finish(self, trial_id: int, state: TrialState, value: float | None = None) -> None:
        self._storage.set_trial_state_values(trial_id, state, None if value is None else [value])

    def reopen(self, trial_id: int) -> None:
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
