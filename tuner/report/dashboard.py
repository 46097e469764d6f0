"""optuna-dashboard, and what it shows beside the trials."""

from socketserver import ThreadingMixIn
from typing import Any, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import sqlalchemy
from optuna.storages import RDBStorage
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial
from optuna_dashboard import wsgi

from tuner.core.errors import BadInput
from tuner.report.access import local_and_read_only
from tuner.storage.database import Storage

_Stored = TypeVar("_Stored", FrozenStudy, FrozenTrial)


class _View(RDBStorage):
    """Without the tuner's raw records, which are pages of JSON and would bury the rest."""

    def __init__(self, database: RDBStorage) -> None:
        super().__init__(database.url, dict(database.engine_kwargs), skip_table_creation=True)
        # The database itself refuses a write, should a page ever make one while it reads.
        sqlalchemy.event.listen(self.engine, "begin", _forbid_writes)

    def get_all_studies(self) -> list[FrozenStudy]:
        return list(map(_readable, super().get_all_studies()))

    def get_all_trials(self, *arguments: Any, **options: Any) -> list[FrozenTrial]:
        return list(map(_readable, super().get_all_trials(*arguments, **options)))

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        return _readable(super().get_best_trial(study_id))


def _forbid_writes(connection: sqlalchemy.Connection) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA query_only = ON")
    else:
        connection.exec_driver_sql("SET TRANSACTION READ ONLY")


def _readable(stored: _Stored) -> _Stored:
    stored.user_attrs = {k: v for k, v in stored.user_attrs.items() if not k.startswith("tuner:")}
    return stored


class _Server(ThreadingMixIn, WSGIServer):
    """A browser's spare connection would stall a server with one thread."""

    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


def dashboard_server(storage: Storage, port: int) -> WSGIServer:
    application = local_and_read_only(wsgi(_View(storage.database)))
    try:
        return make_server("127.0.0.1", port, application, _Server, _QuietHandler)
    except OSError as error:
        raise BadInput(
            f"Can't listen on port {port}: {error.strerror}. Choose another with --port."
        ) from error
