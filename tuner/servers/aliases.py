"""Temporary aliases: the names that callers of a `Server` knew from `Rig`."""

from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from tuner.core.config import Config
from tuner.ollama.process import ServerProcess
from tuner.servers.loaded import Loaded


class Aliases(Protocol):
    @property
    def server(self) -> ServerProcess:
        return cast(ServerProcess, getattr(self, "process", self))

    @property
    def fills_contexts(self) -> bool:
        return bool(cast(Any, self).traits.can_fill_context)

    def running(self, config: Config, **options: Any) -> AbstractContextManager[Loaded]:
        return cast(AbstractContextManager[Loaded], cast(Any, self).load(config, **options))

    def stop(self) -> None:
        cast(Any, self).release()
