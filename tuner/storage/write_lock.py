"""Workers take turns at the database, so that each reads all that the others wrote."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import filelock
import sqlalchemy

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.system.locks import machine_lock
from tuner.system.signals import uninterrupted

T = TypeVar("T")

OUTAGE_SECONDS = 600  # how long a database server may be away
_LOCK_NUMBER = int.from_bytes(b"tuner")


class WriteLock:
    """For a reader, and for a database that no one else has."""

    def __init__(self) -> None:
        self.held = False

    def take(self, work: Callable[[], T]) -> T:
        """`work` may be cut off anywhere and run again, and must then do nothing twice."""
        if self.held:
            return work()
        with uninterrupted(), self._lock():
            self.held = True
            try:
                return work()
            finally:
                self.held = False

    def close(self) -> None:
        pass

    def _lock(self) -> AbstractContextManager[object]:
        return nullcontext()


class FileWriteLock(WriteLock):
    def __init__(self, database: Path, seconds: float) -> None:
        super().__init__()
        self._path, self._seconds = database, seconds
        self._file = machine_lock(str(database.resolve()))

    @contextmanager
    def _lock(self) -> Iterator[None]:
        try:
            self._file.acquire(timeout=self._seconds, poll_interval=0.01)
        except filelock.Timeout:
            raise TunerError(
                f"Another `tune` has kept {self._path} locked for {self._seconds:g} s. Finished "
                "trials are kept. If it is suspended, resume or end it, and run this again."
            ) from None
        try:
            yield
        finally:
            self._file.release()


class ServerWriteLock(WriteLock):
    """On PostgreSQL. A turn that loses its connection, and so its lock, is taken again."""

    def __init__(self, engine: sqlalchemy.Engine, progress: Progress) -> None:
        super().__init__()
        self._engine, self._progress = engine, progress
        self._reached = False

    def take(self, work: Callable[[], T]) -> T:
        if self.held:
            return work()
        failed_at = None
        while True:
            try:
                return super().take(work)
            except Exception as error:
                if not self._reached or not _may_pass(error):
                    raise
                if failed_at is None:
                    failed_at = time.monotonic()
                    self._progress.warn("The database doesn't answer. Waiting for it.")
                elif time.monotonic() > failed_at + OUTAGE_SECONDS:
                    raise
            time.sleep(0.5)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with self._engine.begin() as connection:
            self._reached = True
            # The first lets Ctrl-C through, and the second frees the lock of a machine that died.
            connection.exec_driver_sql(
                "SET LOCAL lock_timeout = '20s'; "
                "SET LOCAL idle_in_transaction_session_timeout = '60s'; "
                f"SELECT pg_advisory_xact_lock({_LOCK_NUMBER})"
            )
            yield


def _may_pass(error: BaseException | None) -> bool:
    while error and not isinstance(error, sqlalchemy.exc.DBAPIError):
        error = error.__cause__
    passing = sqlalchemy.exc.OperationalError, sqlalchemy.exc.InterfaceError
    return isinstance(error, sqlalchemy.exc.DBAPIError) and (
        error.connection_invalidated or isinstance(error, passing)
    )
