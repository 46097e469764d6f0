"""Puts a configuration on the private server, and reads back what really runs."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.errors import TunerError
from tuner.core.outcome import Memory, Status, TrialFailed
from tuner.core.sizing import MLX
from tuner.hardware.gpu import Gpu
from tuner.hardware.watch import Watch
from tuner.measure.loaded import Loaded, effective_settings, model_bytes
from tuner.measure.neighbour import Neighbour
from tuner.measure.placed import identified
from tuner.measure.warm_up import limited_warm_up
from tuner.ollama.abilities import abilities, usual_engine
from tuner.ollama.devices import SELECTING, Device, selecting_variable
from tuner.ollama.failures import classify
from tuner.ollama.model import DEFAULT_REGISTRY, Model, Name
from tuner.ollama.server import Server
from tuner.ollama.store import Store
from tuner.ollama.variables import SELECTING_VARIABLES
from tuner.ollama.variants import Variants
from tuner.workload.request import Request
from tuner.workload.workload import Workload

SEED = 1


class Rig:
    fills_contexts = True  # that call can take many minutes, which only our own server can spare

    def __init__(
        self, server: Server, settings: dict[str, str], variants: Variants, workload: Workload
    ) -> None:
        self.server, self.settings = server, settings
        self.variants, self.workload = variants, workload
        self.loaded: Loaded | None = None
        self.neighbour: Neighbour | None = None
        self.own_gpus: dict[str, str] = {}  # by the names that they have in the study
        self.allotted: Sequence[Device] = ()
        self.imposed: Mapping[str, str] = {}  # the settings that keep the server to those
        self._log_position = 0

    def own_config(self, names: list[str]) -> Config:
        """What the user runs today."""
        options = self.variants.model.parameters | self.workload.client_options
        if {"split_mode", "tensor_split"} & set(names):
            names = [*names, "sched_spread"]  # which they need
        config = {name: configs.from_user(name, options, self.settings) for name in names}
        return config | {"quantization": self.variants.own}

    def variables(self, config: Config) -> dict[str, str]:
        here = _renamed(config, self.own_gpus)
        changed = configs.changes(here, self.own_config(list(config)))
        variables = configs.server_variables(changed)
        self._require_allotted(variables)
        return self.settings | variables

    @contextmanager
    def running(
        self, config: Config, *, fresh: bool = True, warm_up_seconds: float = math.inf
    ) -> Iterator[Loaded]:
        """Load a configuration. A failure in the block ends the server: it may be stuck."""
        try:
            if fresh or self.loaded is None or self.loaded.config != config:
                self.loaded = None
                self.loaded = self._load(config, warm_up_seconds)
            with self.server.at_work():
                yield self.loaded
        except TrialFailed as failure:
            if failure.status not in (Status.TIMED_OUT, Status.CRASHED, Status.OUT_OF_MEMORY):
                raise
            words = self.server.last_words(self._log_position)
            self.release()
            if failure.status is Status.TIMED_OUT or not words or words in str(failure):
                raise
            told = f"{failure} (the log says: {words})"
            raise TrialFailed(classify(told), told) from failure

    def request(self, loaded: Loaded, what: Request | str, **options: Any) -> dict[str, Any]:
        """A call as the user's client makes it, except that a long prompt is refused, not cut."""
        body: dict[str, Any] = {"prompt": what} if isinstance(what, str) else what.body()
        options = {
            "seed": SEED,
            **self.workload.client_options,
            **body.get("options", {}),
            **configs.request_options(loaded.config),
            **options,
        }
        think = {} if self.workload.think is None else {"think": self.workload.think}
        return (
            think
            | body
            | self._naming(loaded.name, loaded.config)
            | {"options": options, "truncate": False}
        )

    def release(self) -> None:
        """Give the memory back, for a wait."""
        self.loaded = None
        self.server.stop()

    def watch(self, gpus: Sequence[Gpu]) -> Watch:
        return Watch(self.server.processes(), gpus)

    def offer(self, model: Model) -> str:
        """The name under which the server has the model."""
        name = Name(DEFAULT_REGISTRY, "library", "trial", model.weights.short_digest)
        Store(self.server.store).link(name, model)
        return str(name)

    def _naming(self, name: str, config: Config) -> dict[str, Any]:
        """The fields of a request that choose the model."""
        return {"model": name}

    def _load(self, config: Config, warm_up_seconds: float = math.inf) -> Loaded:
        try:
            model = self.variants.model_for(config)
        except TunerError as error:
            raise TrialFailed(Status.UNAVAILABLE, str(error)) from error
        name = self.offer(model)
        if self.neighbour:
            self.neighbour.give_way(self.server)
        self._log_position = 0
        restart_seconds = self._serve_empty(self.variables(config))
        self._log_position = self.server.log_position()
        started = time.perf_counter()
        options = self.workload.client_options | configs.request_options(config)
        limit = limited_warm_up(self.server, self._log_position, warm_up_seconds)
        with self.server.at_work(), limit if warm_up_seconds < math.inf else nullcontext():
            self.server.client.ask(self._naming(name, config) | {"options": options})
        return self._read_back(config, model, name, time.perf_counter() - started, restart_seconds)

    def _read_back(
        self, config: Config, model: Model, name: str, seconds: float, restart_seconds: float | None
    ) -> Loaded:
        server, header = self.server, model.header
        load, devices = server.history(self._log_position).last_load, identified(server.devices())
        listed, shares = next(iter(server.client.loaded()), {}), load.shares(devices)
        effective = effective_settings(config, model, load, listed, devices, shares)
        in_study = {own: name for name, own in self.own_gpus.items() if own}
        engine = MLX if model.runs_on_mlx else load.engine or usual_engine(server.version)
        return Loaded(
            config=config,
            model=model,
            name=name,
            effective=_renamed(effective, in_study),
            memory=Memory(
                model_bytes=model_bytes(model, load, listed),
                gpu_bytes=listed.get("size_vram"),
                resident_bytes=server.resident_bytes(),
                shares=shares,
                spilled_experts=load.spilled_experts,
            ),
            seconds=seconds,
            restart_seconds=restart_seconds,
            abilities=abilities(
                server.version,
                gpu=bool(devices or listed.get("size_vram")),
                engine=engine,
                libraries=[device.library for device in devices],
                amd_by_number=selecting_variable("rocm", self.settings) != SELECTING["rocm"][0],
                experts=bool(header.number("expert_count")),
                drafts=bool(header.number("nextn_predict_layers") or model.of_kind("draft")),
                runners=bool(self.variants.runners),
            ),
            engine=engine,
            devices=tuple(devices),
            listed_as_on_gpu=0 < listed.get("size_vram", 0) == listed.get("size"),
        )

    def _require_allotted(self, variables: Mapping[str, str]) -> None:
        """Whatever a space or an earlier study names, no server gets a card beyond the user's."""
        if not any(name in self.settings for name in SELECTING_VARIABLES):
            return
        if "OLLAMA_VULKAN" in variables.keys() & self.imposed.keys():
            raise TrialFailed(Status.UNAVAILABLE, "Vulkan would reach GPUs outside your allocation")
        for name in variables.keys() & SELECTING_VARIABLES:
            ids = [d.id for d in self.allotted if name in SELECTING.get(d.library, ())]
            own = [*ids, *self.settings.get(name, "").replace(" ", "").split(",")]
            for word in set(variables[name].replace(" ", "").split(",")) - {"", "-1"}:
                if not any(configs.names_gpu(word, i) or configs.names_gpu(i, word) for i in own):
                    reason = f"{name}={variables[name]} names a GPU outside your allocation"
                    raise TrialFailed(Status.UNAVAILABLE, reason)

    def _serve_empty(self, variables: dict[str, str]) -> float | None:
        """The seconds that a restart took, if one was needed."""
        if self.server.runs_with(variables):
            try:
                self.server.client.unload()
                return None
            except TrialFailed:
                self.server.stop()  # no fault of the configuration that comes next
        started = time.perf_counter()
        self.server.start(variables)
        return time.perf_counter() - started


def _renamed(config: Config, names: dict[str, str]) -> Config:
    """`names` has single GPUs, and may have a whole list, for which "" leaves the knob unset."""
    renamed = dict(config)
    for name in ("gpus", "rocm_gpus"):
        if names and (listed := config.get(name)):
            each = ",".join(names.get(word, word) for word in configs.chosen_gpus({name: listed}))
            renamed[name] = names.get(str(listed), each) or None
    return renamed
