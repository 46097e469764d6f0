"""One study's rows in Optuna's storage. No other file uses Optuna's private names."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import optuna
import sqlalchemy
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import BaseStorage, RDBStorage
from optuna.storages._heartbeat import BaseHeartbeatThread, get_heartbeat_thread
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tuner.core.values import Value
from tuner.storage.schema import FORMAT_KEY, LOG, PREFIX, RECORD_KEY, WORKER_KEY

FAILURES = sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError
FrozenStudy: TypeAlias = optuna.study._frozen.FrozenStudy
_ATTRIBUTE_TABLES = "study_user_attributes", "study_system_attributes"


class Database(RDBStorage):
    def __init__(self, url: str, engine_options: dict[str, Any], beat_seconds: int) -> None:
        """Optuna fails a trial that has missed six heartbeats."""
        with warnings.catch_warnings(action="ignore"):
            super().__init__(
                url, engine_options, heartbeat_interval=beat_seconds, grace_period=6 * beat_seconds
            )

    def record_heartbeat(self, trial_id: int) -> None:
        """An outage would otherwise end Optuna's thread with a traceback."""
        with suppress(*FAILURES):
            super().record_heartbeat(trial_id)

    def _get_stale_trial_ids(self, study_id: int) -> list[int]:
        """Optuna would wait for ever on a trial whose worker died before its first heartbeat."""
        statement = (
            "SELECT trial_id FROM trials WHERE study_id = :id AND state = 'RUNNING' "
            "AND trial_id NOT IN (SELECT trial_id FROM trial_heartbeats)"
        )
        with self.engine.connect() as connection:
            silent = connection.scalars(sqlalchemy.text(statement), {"id": study_id}).all()
        for trial_id in silent:
            self.record_heartbeat(trial_id)
        return super()._get_stale_trial_ids(study_id)


def distributions(choices: Mapping[str, Sequence[Value]]) -> dict[str, BaseDistribution]:
    return {name: CategoricalDistribution(values) for name, values in choices.items()}


def own_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {n.removeprefix(PREFIX): value for n, value in stored.items() if n.startswith(PREFIX)}


def shown_attributes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are meant for people. The tuner's own are pages of JSON."""
    return {name: value for name, value in stored.items() if not name.startswith(PREFIX)}


def is_half_made(storage: BaseStorage, study: FrozenStudy) -> bool:
    """True for what a tuner leaves when it is killed as it creates a study."""
    own = own_attributes(study.user_attrs)
    is_empty = not study.user_attrs and not storage.get_n_trials(study._study_id)
    return (is_empty or RECORD_KEY in own) and FORMAT_KEY not in own


def rename(storage: RDBStorage, name: str, new_name: str) -> None:
    """Optuna has no call for this, and a copy would lose the system attributes."""
    with storage.engine.begin() as connection:
        statement = sqlalchemy.text("UPDATE studies SET study_name = :new WHERE study_name = :old")
        connection.execute(statement, {"new": new_name, "old": name})


class OptunaAdapter:
    def __init__(self, storage: BaseStorage, name: str) -> None:
        self._storage = storage
        self._name = name
        self._id = storage.get_study_id_from_name(name)

    @staticmethod
    def create(storage: BaseStorage, name: str, units: Mapping[str, bool], record: object) -> None:
        """`units` has each objective's unit, and whether more of it is better."""
        with suppress(KeyError):
            optuna.delete_study(study_name=name, storage=storage)  # see is_half_made
        directions = [StudyDirection["MAXIMIZE" if up else "MINIMIZE"] for up in units.values()]
        study = optuna.create_study(storage=storage, study_name=name, directions=directions)
        study.set_user_attr(PREFIX + RECORD_KEY, record)
        with warnings.catch_warnings(action="ignore"):
            study.set_metric_names(list(units))

    @property
    def optuna(self) -> optuna.Study:
        """It is loaded anew, since Optuna's cache assumes that a finished trial never changes."""
        return optuna.load_study(study_name=self._name, storage=self._storage)

    def attributes(self, *, hidden: bool) -> dict[str, Any]:
        storage = self._storage
        read = storage.get_study_system_attrs if hidden else storage.get_study_user_attrs
        return own_attributes(read(self._id))

    def count_observations(self) -> int | None:
        """This spares reading them all where no other worker has added one."""
        if not isinstance(self._storage, RDBStorage):
            return None
        count = "(SELECT count(*) FROM {} WHERE study_id = :id AND key LIKE :log)"
        statement = "SELECT " + " + ".join(map(count.format, _ATTRIBUTE_TABLES))
        with self._storage.engine.connect() as connection:
            values = {"id": self._id, "log": f"{PREFIX}{LOG}%"}
            return int(connection.execute(sqlalchemy.text(statement), values).scalar_one())

    def set(self, name: str, value: Any, *, hidden: bool = False) -> None:
        storage = self._storage
        write = storage.set_study_system_attr if hidden else storage.set_study_user_attr
        # Another worker may insert the same key first, and the second attempt then updates it.
        try:
            write(self._id, PREFIX + name, value)
        except optuna.exceptions.StorageInternalError:
            write(self._id, PREFIX + name, value)

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._storage.get_all_trials(self._id, deepcopy=False, states=states or None)

    def begin_trial(
        self, values: Mapping[str, Any], ranges: dict[str, BaseDistribution], worker: object = None
    ) -> int:
        trial = optuna.create_trial(
            state=TrialState.RUNNING,
            params={name: values[name] for name in ranges},
            distributions=ranges,
            user_attrs={PREFIX + WORKER_KEY: worker},
        )
        return self._storage.get_trial_number_from_id(
            self._storage.create_new_trial(self._id, trial)
        )

    def beating(self, number: int) -> BaseHeartbeatThread:
        """Optuna starts this thread by itself only within `optimize`."""
        return get_heartbeat_thread(self._trial_id(number), self._storage)

    def fail_stale_trials(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            optuna.storages.fail_stale_trials(self.optuna)

    def fail(self, number: int) -> None:
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            self._storage.set_trial_state_values(self._trial_id(number), TrialState.FAIL)

    def show(
        self, number: int, attributes: Mapping[str, Any], values: list[float], state: TrialState
    ) -> None:
        trial_id = self._trial_id(number)
        self._reopen(trial_id)
        # Another worker that shows the same trial may finish it first.
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            for name, shown in attributes.items():
                self._storage.set_trial_user_attr(trial_id, name, shown)
            self._storage.set_trial_state_values(trial_id, state, values or None)

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def _reopen(self, trial_id: int) -> None:
        """Optuna has no call that changes a finished trial."""
        if isinstance(self._storage, RDBStorage):
            with self._storage.engine.begin() as connection:
                statement = "UPDATE trials SET state = 'RUNNING' WHERE trial_id = :id"
                connection.execute(sqlalchemy.text(statement), {"id": trial_id})
        else:
            self._storage.get_trial(trial_id).state = TrialState.RUNNING
