"""What lies under a server: a process of ours, or a connection to someone else's."""

from contextlib import AbstractContextManager
from typing import Protocol

from tuner.ollama.client import Client
from tuner.ollama.devices import Device
from tuner.ollama.log.history import History


class Endpoint(Protocol):
    @property
    def client(self) -> Client: ...

    @property
    def version(self) -> str: ...

    def at_work(self) -> AbstractContextManager[None]:
        """Around each wait for the server."""

    def log_position(self) -> int:
        """The log's present end, for `history`."""

    def history(self, since: int = 0) -> History: ...

    def devices(self) -> list[Device]: ...

    def resident_bytes(self) -> int | None: ...
