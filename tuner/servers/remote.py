"""A server that is already running (`--host`). It is never restarted, and nothing is made on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import psutil

from tuner.core.outcome import Status, TrialFailed
from tuner.core.values import Config
from tuner.hardware.gpu import Gpu
from tuner.hardware.resource_monitor import ResourceMonitor
from tuner.models.variants import Variants
from tuner.ollama.errors import OllamaError
from tuner.ollama.log.history import History
from tuner.ollama.model import Model
from tuner.servers.connection import Connection
from tuner.servers.gpus import StudyGpus
from tuner.servers.loader import Loader
from tuner.servers.protocol import Traits
from tuner.servers.read_back import Loaded
from tuner.servers.request_options import changed_variables, request_body, users_config
from tuner.workload.request import Request
from tuner.workload.workload import Workload


class Precautions(Protocol):
    """Keeps from a server what would hold it for long, by raising `TrialFailed`."""

    def before_load(
        self, server: "RemoteServer", config: Config, load: Callable[[Config], Loaded]
    ) -> None:
        """`load` takes no precautions, and is for trying milder settings first."""

    def after_load(self, server: "RemoteServer", loaded: Loaded) -> None: ...


class RemoteServer:
    traits = Traits(
        can_restart=False,
        can_build_weights=False,
        can_set_parameters=False,
        can_fill_context=False,
        is_shared=True,
    )
    installation = None
    contention = None

    def __init__(
        self,
        connection: Connection,
        variants: Variants,
        workload: Workload,
        precautions: Precautions,
    ) -> None:
        self.connection = connection
        self.client = connection.client
        self.version = connection.version
        self.deadline = connection.deadline
        self.service = connection.service
        self.settings = connection.settings
        self.settings_from = connection.settings_from
        self.runner_config = connection.runner_config
        self.variants = variants
        self.workload = workload
        self.loaded: Loaded | None = None
        self._precautions = precautions
        self._loader = Loader(connection, variants, workload, has_other_clients=True)

    def own_config(self, names: list[str]) -> Config:
        return users_config(names, self.variants, self.workload, self.settings)

    @contextmanager
    def load(
        self, config: Config, *, fresh: bool = True, warm_up_seconds: float = math.inf
    ) -> Iterator[Loaded]:
        """A warm-up is never cut short here. Hopeless settings are kept away instead."""
        with self._loader.recovering(self.release):
            if fresh or self.loaded is None or self.loaded.config != config:
                self.loaded = None
                self.loaded = self._load_carefully(config)
            with self.connection.at_work():
                yield self.loaded

    def request(self, loaded: Loaded, what: Request | str, **options: Any) -> dict[str, Any]:
        naming = _naming(loaded.name, loaded.config)
        return request_body(self.workload, loaded.config, naming, what, options)

    def offer(self, model: Model) -> str:
        self.client.ours.add(model.label)
        return model.label

    def release(self) -> None:
        """Leaving a request ends it after its batch, and the next load starts afresh anyway."""
        self.loaded = None

    def take_up_gpus(self, study: StudyGpus) -> None:
        """No configuration chooses among its GPUs."""

    def monitor(self, gpus: Sequence[Gpu]) -> ResourceMonitor:
        return _TrafficMonitor(self.connection, gpus)

    def processes(self) -> list[psutil.Process]:
        return self.connection.processes()

    def log_position(self) -> int:
        return self.connection.log_position()

    def history(self, since: int = 0) -> History:
        return self.connection.history(since)

    def _load_carefully(self, config: Config) -> Loaded:
        self._precautions.before_load(self, config, self._load)
        loaded = self._load(config)
        self._require_runner(loaded)
        self._precautions.after_load(self, loaded)
        return loaded

    def _load(self, config: Config) -> Loaded:
        self.runner_config.require_unchanged()
        model = self._loader.begin(config)
        naming = _naming(self.offer(model), config)
        changed = changed_variables(config, self.own_config(list(config)))
        if self.settings | changed != self.connection.settings:
            raise TrialFailed(Status.UNAVAILABLE, "this server's settings can't be changed")
        with suppress(OllamaError):  # no fault of the configuration that comes next
            self.client.unload()
        return self._loader.load(config, model, naming, self.settings)

    def _require_runner(self, loaded: Loaded) -> None:
        """By the digest, as /api/ps has one word for both of the runners of GGUF files."""
        ran = next(iter(self.client.loaded()), {}).get("digest")
        if (asked := loaded.config.get("runner")) and ran != loaded.model.digest:
            raise TrialFailed(Status.IGNORED, f"asked for runner {asked}, but Ollama ran another")


class _TrafficMonitor(ResourceMonitor):
    def __init__(self, connection: Connection, gpus: Sequence[Gpu]) -> None:
        processes = connection.processes()
        super().__init__(processes, gpus)
        self._client = connection.client
        self._local = bool(processes)
        self._disturbances = connection.client.disturbances

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.shared = self._client.disturbances > self._disturbances
        if not self._local:
            self.other_cpu_load = 0.0  # this machine's load is nothing to a server elsewhere


def _naming(name: str, config: Config) -> dict[str, Any]:
    """The fields of a request that choose the model."""
    runner = {"runner": config["runner"]} if config.get("runner") else {}
    return {"model": name} | runner
