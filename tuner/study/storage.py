"""The database that holds studies: opening it, and finding one in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
import sqlalchemy
from optuna.storages import RDBStorage

from tuner.core.errors import BadInput, TunerError, did_you_mean
from tuner.core.files import require_writable
from tuner.core.signals import uninterrupted
from tuner.study.study import FORMAT_KEY, UPDATED_KEY, Study

LOCK_SECONDS = 30


class Storage:
    def __init__(self, place: str | Path) -> None:
        try:
            self.url = (
                sqlalchemy.make_url(str(place))
                if "://" in str(place)
                else sqlalchemy.URL.create("sqlite", database=str(Path(place).expanduser()))
            )
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise BadInput("--storage is no valid URL. Give a path, such as studies.db.") from None
        self.path = None
        if self.url.get_backend_name() == "sqlite":
            if self.url.database in (None, "", ":memory:"):
                raise BadInput("--storage names no file. Give a path, such as studies.db.")
            self.path = Path(str(self.url.database))
        self._database: RDBStorage | None = None

    def __str__(self) -> str:
        return str(self.path or self.url.render_as_string(hide_password=True))

    @contextmanager
    def opened(self, *, writing: bool = False, may_be_missing: bool = False) -> Iterator["Storage"]:
        """Within the block, the database's failures become messages."""
        if self.path and writing:
            require_writable(self.path.parent, "--storage")
            if self.path.exists() and not (self.path.is_file() and os.access(self.path, os.W_OK)):
                raise BadInput(f"Can't write to {self}. Choose another file with --storage.")
        elif self.path and not self.path.is_file() and not may_be_missing:
            raise BadInput(f"There are no studies in {self}. Run `tune`, or give --storage.")
        try:
            if not self.path or self.path.exists():
                _ = self.database  # a bad file is reported before any long work
            yield self
        except (sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
            raise TunerError(
                f"The storage {self} failed: {_words(error)}. Finished trials are kept. Close "
                "other programs that write to it, check the free disk space, and run this again."
            ) from error
        finally:
            if self._database:
                self._database.remove_session()
                self._database.engine.dispose()
                self._database = None

    @property
    def database(self) -> RDBStorage:
        if self._database is None:
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            options = {"connect_args": {"timeout": LOCK_SECONDS}} if self.path else {}
            try:
                url = self.url.render_as_string(hide_password=False)
                self._database = RDBStorage(url, engine_kwargs=options)
            except (sqlalchemy.exc.SQLAlchemyError, ImportError, RuntimeError) as error:
                raise BadInput(
                    f"Can't open the storage {self}: {_words(error)}. Name another with --storage."
                ) from error
        return self._database

    def names(self) -> list[str]:
        """The tuner's studies, latest first. Other programs' are left alone."""
        ours = [s for s in self._all() if FORMAT_KEY in s.user_attrs]
        ours.sort(key=lambda study: study.user_attrs.get(UPDATED_KEY, ""), reverse=True)
        return [study.study_name for study in ours]

    def find(self, name: str) -> Study | None:
        found = next((study for study in self._all() if study.study_name == name), None)
        if found and FORMAT_KEY in found.user_attrs:
            return Study(self.database, name)
        if found and not Study.is_unfinished(found):
            raise BadInput(f"{self} has another program's study {name}. Choose another --study.")
        return None

    def get(self, name: str | None) -> Study:
        """A study by name, or the latest."""
        names = self.names()
        if not names:
            raise BadInput(f"There are no studies in {self}. Run `tune`, or give --storage.")
        if name is not None and name not in names:
            raise BadInput(
                f"{self} has no study {name}.{did_you_mean(name, names)} `tune list` shows them."
            )
        return Study(self.database, name or names[0])

    @uninterrupted()
    def _all(self) -> list[optuna.study._frozen.FrozenStudy]:
        return [] if self.path and not self.path.exists() else self.database.get_all_studies()


def _words(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0].rstrip(".")
