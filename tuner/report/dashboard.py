"""optuna-dashboard, and what it shows beside the trials."""

import csv
import io
from collections.abc import Callable
from socketserver import ThreadingMixIn
from typing import Any, TypeVar
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import sqlalchemy
from optuna.storages import RDBStorage
from optuna.study._frozen import FrozenStudy
from optuna.trial import FrozenTrial
from optuna_dashboard import wsgi

from tuner.core.cells import cell
from tuner.core.errors import BadInput
from tuner.report.access import local_and_read_only
from tuner.storage.database import Storage
from tuner.storage.optuna_adapter import shown_attributes
from tuner.storage.schema import PREFIX

_Stored = TypeVar("_Stored", FrozenStudy, FrozenTrial)
_NOTE = "dashboard:note_str:"  # a study's note is stored in numbered pieces
# Stored studies may have the user's text after these, in a note and in a reason.
_MODELFILE, _ANSWER = "\n### Modelfile\n", " raw="


class _View(RDBStorage):
    """Without the tuner's raw records, which are pages of JSON and would bury the rest."""

    def __init__(self, database: RDBStorage) -> None:
        super().__init__(database.url, dict(database.engine_kwargs), skip_table_creation=True)
        # The database itself refuses a write, should a page ever make one while it reads.
        sqlalchemy.event.listen(self.engine, "begin", _forbid_writes)

    def get_all_studies(self) -> list[FrozenStudy]:
        return [_without_modelfile(_readable(study)) for study in super().get_all_studies()]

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
    shown = shown_attributes(stored.user_attrs)
    stored.user_attrs = {name: _without_answer(value) for name, value in shown.items()}
    return stored


def _without_answer(value: object) -> object:
    return value.partition(_ANSWER)[0] if isinstance(value, str) else value


def _without_modelfile(study: FrozenStudy) -> FrozenStudy:
    attributes = study.system_attrs
    if pieces := sum(name.startswith(_NOTE) for name in attributes):
        note = "".join(attributes.pop(f"{_NOTE}{number}") for number in range(pieces))
        attributes[f"{_NOTE}0"] = note.partition(_MODELFILE)[0]
    return study


def _as_plain_table(download: Callable[..., object]) -> Callable[..., object]:
    """The download reads trials through a cache of Optuna's, which bypasses `_View`."""
    csv.field_size_limit(2**31 - 1)  # a raw record can be longer than the default

    def plain(**place: object) -> object:
        table = download(**place)
        if not isinstance(table, str):  # it is a refusal
            return table
        rows, text = list(csv.reader(io.StringIO(table, newline=""))), io.StringIO()
        shown = [n for n, name in enumerate(rows[0]) if f"UserAttribute {PREFIX}" not in name]
        csv.writer(text).writerows([cell(_without_answer(row[n])) for n in shown] for row in rows)
        return text.getvalue()

    return plain


class _Server(ThreadingMixIn, WSGIServer):
    """A browser's spare connection would stall a server with one thread."""

    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        pass


def dashboard_server(storage: Storage, port: int) -> WSGIServer:
    pages = wsgi(_View(storage.database))
    for route in pages.routes:
        if route.rule.startswith("/csv/"):
            route.callback = _as_plain_table(route.callback)
    application = local_and_read_only(pages)
    try:
        return make_server("127.0.0.1", port, application, _Server, _QuietHandler)
    except OSError as error:
        raise BadInput(
            f"Can't listen on port {port}: {error.strerror}. Choose another with --port."
        ) from error
