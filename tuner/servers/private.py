"""A server that the tuner starts and has to itself, from `ollama` or from `--serve-command`."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from tuner.core.route import ROUTE, Route
from tuner.core.values import Config
from tuner.hardware.gpu import Gpu
from tuner.hardware.resource_monitor import ResourceMonitor
from tuner.knobs import KNOBS
from tuner.knobs.config import request_options
from tuner.knobs.gpu_lists import GPU_KNOBS
from tuner.models.variants import Variants
from tuner.ollama.client import Client
from tuner.ollama.devices import Device
from tuner.ollama.errors import OllamaError
from tuner.ollama.installation import Installation
from tuner.ollama.log.history import History
from tuner.ollama.model import DEFAULT_REGISTRY, Model, Name
from tuner.ollama.process import ServerProcess
from tuner.ollama.runner_config import RunnerConfig
from tuner.ollama.store import Store
from tuner.servers.gpu_contention import GpuContention
from tuner.servers.gpus import Allotment, GpuNames, StudyGpus
from tuner.servers.loader import Loader
from tuner.servers.protocol import Traits
from tuner.servers.read_back import Loaded
from tuner.servers.request_options import changed_variables, request_body, users_config
from tuner.workload.request import Request
from tuner.workload.workload import Workload

_SHORT_ANSWER: dict[str, Any] = {"prompt": "1, 2, 3,", "raw": True, "options": {"num_predict": 4}}
_SHORT_EMBEDDING: dict[str, Any] = {ROUTE: Route.EMBED, "input": "1, 2, 3"}
_OTHER_MODEL_SECONDS = 120


class PrivateServer:
    traits = Traits(
        can_restart=True,
        can_build_weights=True,
        can_set_parameters=True,
        can_fill_context=True,
        is_shared=False,
    )

    def __init__(
        self,
        process: ServerProcess,
        installation: Installation,
        variants: Variants,
        workload: Workload,
        devices: Sequence[Device],
        contention: GpuContention | None,
    ) -> None:
        """`devices` are the GPUs that it may use."""
        self.process = process
        self.deadline = process.deadline
        self.installation = installation
        self.service = installation.service
        self.settings = installation.settings
        self.settings_from = installation.settings_from
        self.runner_config = RunnerConfig.read(
            process.version, installation.environment, Path.home()
        )
        self.variants = variants
        self.workload = workload
        self.contention = contention
        self.allotment = Allotment(devices, installation.imposed)
        self.loaded: Loaded | None = None
        self._gpu_names = GpuNames({})
        self._loader = Loader(process, variants, workload)

    @property
    def client(self) -> Client:
        return self.process.client

    @property
    def version(self) -> str:
        return self.process.version

    def own_config(self, names: list[str]) -> Config:
        return users_config(names, self.variants, self.workload, self.settings)

    @contextmanager
    def load(
        self, config: Config, *, fresh: bool = True, warm_up_seconds: float = math.inf
    ) -> Iterator[Loaded]:
        with self._loader.recovering(self.release):
            if fresh or self.loaded is None or self.loaded.config != config:
                self.loaded = None
                self.loaded = self._load(config, warm_up_seconds)
            with self.process.at_work():
                yield self.loaded

    def request(self, loaded: Loaded, what: Request | str, **options: Any) -> dict[str, Any]:
        return request_body(self.workload, loaded.config, {"model": loaded.name}, what, options)

    def offer(self, model: Model) -> str:
        name = Name(DEFAULT_REGISTRY, "library", "trial", model.weights.short_digest)
        Store(self.process.store).link(name, model)
        return str(name)

    def release(self) -> None:
        self.loaded = None
        self.process.stop()

    def try_other(self, model: Model, config: Config) -> str:
        """Why another model fails with a configuration's variables, or nothing."""
        self.loaded = None
        if self.contention:
            self.contention.give_way(self.process)
        call = _SHORT_ANSWER if model.header.generates_text else _SHORT_EMBEDDING
        try:
            self._serve_empty(self.variables_for(config))
            with self.process.at_work():
                self.client.ask({"model": self.offer(model), **call}, _OTHER_MODEL_SECONDS)
        except OllamaError as error:
            self.release()
            return str(error)
        return ""

    def take_up_gpus(self, study: StudyGpus) -> None:
        ids = self.allotment.ids
        if study.ids != ids or study.settings != self.settings:
            self._gpu_names = GpuNames.between(study, ids, self.own_config([*GPU_KNOBS]))

    def monitor(self, gpus: Sequence[Gpu]) -> ResourceMonitor:
        return ResourceMonitor(self.processes(), gpus)

    def processes(self) -> list[psutil.Process]:
        return self.process.processes()

    def log_position(self) -> int:
        return self.process.log_position()

    def history(self, since: int = 0) -> History:
        return self.process.history(since)

    def _load(self, config: Config, warm_up_seconds: float) -> Loaded:
        self.runner_config.require_unchanged()
        model = self._loader.begin(config)
        naming = {"model": self._offer_for(model, config)}
        if self.contention:
            self.contention.give_way(self.process)
        restart_seconds = self._serve_empty(self.variables_for(config))
        loaded = self._loader.load(
            config,
            model,
            naming,
            self.settings,
            restart_seconds=restart_seconds,
            warm_up_seconds=warm_up_seconds,
        )
        return replace(loaded, effective=self._gpu_names.for_study(loaded.effective))

    def _offer_for(self, model: Model, config: Config) -> str:
        """Requests that can't send options get them as the winner's users will: from the model."""
        if self.workload.is_native:
            return self.offer(model)
        options = self.workload.client_options | request_options(config)
        held = model.with_parameters({n: value for n, value in options.items() if n in KNOBS})
        name = Name(DEFAULT_REGISTRY, "library", "trial", held.digest[:12])
        Store(self.process.store).link(name, held)
        return str(name)

    def variables_for(self, config: Config) -> dict[str, str]:
        own = self.own_config(list(config))
        changed = changed_variables(self._gpu_names.for_worker(config), own)
        self.allotment.require_within(changed, self.settings)
        return self.settings | changed

    def _serve_empty(self, variables: dict[str, str]) -> float | None:
        """The seconds that a restart took, if one was needed."""
        if self.process.runs_with(variables):
            try:
                self.client.unload()
                return None
            except OllamaError:
                self.process.stop()  # no fault of the configuration that comes next
        started = time.perf_counter()
        self.process.start(variables)
        return time.perf_counter() - started
