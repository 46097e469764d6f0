"""The part of a load that is the same on every server: send it, time it and read it back."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.outcome import Memory, Status, TrialFailed
from tuner.core.route import ROUTE, Route
from tuner.core.sizing import MLX
from tuner.core.values import Config
from tuner.hardware.memory import oom_kills
from tuner.knobs import config as configs
from tuner.knobs.facts import Capabilities
from tuner.models.variants import Variants
from tuner.ollama.capabilities import has_flash_attention_on_cpu, usual_engine
from tuner.ollama.devices import selecting_variable
from tuner.ollama.errors import OllamaError, known_words
from tuner.ollama.log.history import last_words
from tuner.ollama.model import Model
from tuner.servers.endpoint import Endpoint
from tuner.servers.failures import may_be_stuck, trial_failure
from tuner.servers.read_back import Loaded, effective_settings, model_bytes
from tuner.servers.read_back_gpus import identified
from tuner.servers.watched_load import watched_load
from tuner.workload.workload import Workload


class Loader:
    def __init__(
        self,
        endpoint: Endpoint,
        variants: Variants,
        workload: Workload,
        *,
        has_other_clients: bool = False,
    ) -> None:
        self._endpoint = endpoint
        self._variants = variants
        self._workload = workload
        self._log_position = 0  # where the latest load begins
        self._has_other_clients = has_other_clients
        self._log_is_clean = False  # of requests, from that position on
        self._takes_requests = False  # a load is sent no text, so its errors can quote none

    def begin(self, config: Config) -> Model:
        """The model that a configuration names, which is built if need be."""
        try:
            model = self._variants.model_for(config)
        except TunerError as error:
            raise TrialFailed(Status.UNAVAILABLE, str(error)) from error
        self._log_position = 0  # a restart begins a new log
        self._log_is_clean = False  # unless it does, this log has the earlier requests
        self._takes_requests = False
        return model

    def load(
        self,
        config: Config,
        model: Model,
        naming: dict[str, Any],
        settings: Mapping[str, str],
        *,
        restart_seconds: float | None = None,
        warm_up_seconds: float = math.inf,
    ) -> Loaded:
        """On a server that has nothing of ours loaded. `naming` chooses the model there."""
        endpoint = self._endpoint
        self._log_position = endpoint.log_position()
        self._log_is_clean = not self._has_other_clients
        options = self._workload.client_options | configs.request_options(config)
        route = {ROUTE: Route.EMBED} if self._workload.embeds else {}
        started = time.perf_counter()
        with endpoint.at_work(), watched_load(endpoint, self._log_position, warm_up_seconds):
            endpoint.client.ask(naming | route | {"options": options})
        seconds = time.perf_counter() - started
        self._takes_requests = True
        return self._read_back(config, model, naming["model"], settings, seconds, restart_seconds)

    @contextmanager
    def recovering(self, release: Callable[[], None]) -> Iterator[None]:
        """Ollama's errors leave the block as a trial's failure. A stuck server is released."""
        kills_before = oom_kills()
        try:
            yield
        except OllamaError as error:
            logged = ""
            if may_be_stuck(error):
                logged = last_words(self._endpoint.history(self._log_position).events)
                release()
            if not self._log_is_clean:
                logged = known_words(logged)
            raise trial_failure(
                error,
                logged,
                kernel_freed_memory=oom_kills() > kills_before,
                may_quote=self._takes_requests,
            ) from error

    def _read_back(
        self,
        config: Config,
        model: Model,
        name: str,
        settings: Mapping[str, str],
        seconds: float,
        restart_seconds: float | None,
    ) -> Loaded:
        endpoint = self._endpoint
        load = endpoint.history(self._log_position).last_load
        devices = identified(endpoint.devices())
        listed = next(iter(endpoint.client.loaded()), {})
        shares = load.shares(devices)
        engine = MLX if model.runs_on_mlx else load.engine or usual_engine(endpoint.version)
        capabilities = Capabilities(
            engine=engine,
            gpu=engine != MLX and bool(devices or listed.get("size_vram")),  # MLX places by itself
            flash_attention_on_cpu=has_flash_attention_on_cpu(endpoint.version),
            libraries=tuple(device.library for device in devices),
            amd_by_number=selecting_variable("rocm", settings) != selecting_variable("rocm", {}),
            other_runners=bool(self._variants.runners),
            model_parts=model.parts,
            model_numbers=model.header.numbers,
            conversations=bool(self._workload.conversations),
            writes_answers=not self._workload.embeds,
        )
        return Loaded(
            config=config,
            model=model,
            name=name,
            effective=effective_settings(config, model, load, listed, devices, shares),
            memory=Memory(
                model_bytes=model_bytes(model, load, listed),
                gpu_bytes=listed.get("size_vram"),
                resident_bytes=endpoint.resident_bytes(),
                shares=shares,
                spilled_experts=load.spilled_experts,
            ),
            seconds=seconds,
            restart_seconds=restart_seconds,
            capabilities=capabilities,
            engine=engine,
            devices=tuple(devices),
            listed_as_on_gpu=0 < listed.get("size_vram", 0) == listed.get("size"),
            projection=load.projection,
        )
