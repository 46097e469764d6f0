"""Puts a configuration on the private server, and reads back what really runs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.errors import TunerError
from tuner.core.knobs import KNOBS, knob, setting
from tuner.core.outcome import Memory, Status, TrialFailed
from tuner.hardware.gpu import Gpu
from tuner.hardware.watch import Watch
from tuner.measure.neighbour import Neighbour
from tuner.measure.placed import placement_settings
from tuner.ollama import logs
from tuner.ollama.abilities import abilities
from tuner.ollama.address import server_url
from tuner.ollama.devices import Device, devices_found, shares
from tuner.ollama.model import DEFAULT_REGISTRY, Model, Name
from tuner.ollama.server import Server
from tuner.ollama.store import CannotLink, Store
from tuner.ollama.variants import Variants
from tuner.workload.request import Request
from tuner.workload.workload import Workload

SEED = 1
_ONLY_ON_GPUS = ("gpus", "rocm_gpus", "sched_spread", "tensor_split", "cpu_moe_layers")


@dataclass(frozen=True)
class Loaded:
    config: Config
    model: Model
    name: str
    effective: Config  # lacks what couldn't be read back
    memory: Memory
    seconds: float
    restart_seconds: float | None  # None where the server was running as needed
    abilities: frozenset[str]
    engine: str = ""
    devices: tuple[Device, ...] = ()

    @property
    def context(self) -> int | None:
        size = self.effective.get("num_ctx", self.config.get("num_ctx"))
        return int(size) if size else None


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
        return self.settings | configs.server_variables(changed)

    @contextmanager
    def running(self, config: Config, *, fresh: bool = True) -> Iterator[Loaded]:
        """Load a configuration. A failure in the block ends the server: it may be stuck."""
        try:
            if fresh or self.loaded is None or self.loaded.config != config:
                self.loaded = None
                self.loaded = self._load(config)
            with self.server.at_work():
                yield self.loaded
        except TrialFailed as failure:
            if failure.status not in (Status.TIMED_OUT, Status.CRASHED, Status.OUT_OF_MEMORY):
                raise
            words = logs.last_words(self.server.log(self._log_position))
            self.release()
            if failure.status is Status.TIMED_OUT or not words or words in str(failure):
                raise
            told = f"{failure} (the log says: {words})"
            raise TrialFailed(logs.classify(told), told) from failure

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
        return think | body | {"model": loaded.name, "options": options, "truncate": False}

    def release(self) -> None:
        """Give the memory back, for a wait."""
        self.loaded = None
        self.server.stop()

    def watch(self, gpus: Sequence[Gpu]) -> Watch:
        return Watch(self.server.processes(), gpus)

    def _load(self, config: Config) -> Loaded:
        try:
            model = self.variants.get(str(config["quantization"]))
        except TunerError as error:
            raise TrialFailed(Status.UNAVAILABLE, str(error)) from error
        name = self._offer(model)
        if self.neighbour:
            self.neighbour.give_way(self.server)
        self._log_position = 0
        restart_seconds = self._serve_empty(self.variables(config))
        self._log_position = self.server.log_position()
        started = time.perf_counter()
        options = self.workload.client_options | configs.request_options(config)
        with self.server.at_work():
            self.server.client.ask({"model": str(name), "options": options})
        seconds = time.perf_counter() - started

        log = self.server.log(self._log_position)
        load, devices = logs.read_load(log), tuple(devices_found(self.server.log_start()))
        shown = next(iter(self.server.client.loaded()), {})
        effective = load.settings | {"quantization": config["quantization"]}
        if shown.get("context_length"):
            effective.setdefault("num_ctx", shown["context_length"])
        has_gpu = bool(devices or shown.get("size_vram"))
        if not has_gpu:
            effective["num_gpu"] = 0
        held, header = shares(log, devices), model.header
        asked = {setting(name): value for name, value in config.items()}
        further = load.further | placement_settings(asked | effective, header, devices, held)
        effective |= {n: further[setting(n)] for n in config if setting(n) in further}
        effective = _renamed(effective, {own: name for name, own in self.own_gpus.items() if own})
        # No log confirms an arbitrary variable, but two values of it are two configurations.
        unread = {name: value for name, value in config.items() if name not in effective}
        effective |= {
            name: value
            for name, value in unread.items()
            if name not in KNOBS or (value is None and name in _ONLY_ON_GPUS)
        }
        resident = self.server.resident_bytes()
        memory = Memory(shown.get("size"), shown.get("size_vram"), resident, held)
        able = abilities(
            self.server.version,
            gpu=has_gpu,
            runner=load.runner,
            engine=load.engine,
            libraries=[device.library for device in devices],
            experts=bool(header.number("expert_count")),
            drafts=bool(header.number("nextn_predict_layers") or model.of_kind("draft")),
        )
        loaded = config, model, str(name), effective, memory, seconds, restart_seconds, able
        return Loaded(*loaded, load.engine, devices)

    def _offer(self, model: Model) -> str:
        """The name under which the server has the model."""
        name = Name(DEFAULT_REGISTRY, "library", "trial", model.weights.short_digest)
        try:
            Store(self.server.store).link(name, model)
        except CannotLink as error:
            raise TunerError(
                f"{error} Set TUNER_CACHE to a folder on the store's drive, or time your running "
                f"server instead:\n  tune --host {server_url()} --model {self.variants.model.label}"
            ) from error
        return str(name)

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


def ignored_knobs(loaded: Loaded, baseline: Config) -> list[str]:
    """The changes from the baseline that the server didn't make."""
    ceilings = {
        "num_batch": loaded.context,
        "num_gpu": loaded.model.header.number("block_count") + 1,
    }
    ignored = []
    for name, asked in configs.changes(loaded.config, baseline).items():
        ran = loaded.effective.get(name, asked)
        automatic = asked is None or (knob(name).type is int and int(asked) < 0)
        # These two leave Ollama a choice: of fewer GPUs than it sees, or of all that it needs.
        if name in ("gpus", "rocm_gpus"):
            automatic |= {*configs.chosen_gpus({name: ran})} <= {
                *configs.chosen_gpus({name: asked})
            }
        automatic |= name == "sched_spread" and not asked
        capped = ran == ceilings.get(name) and name in ceilings and int(asked or 0) > int(ran or 0)
        if ran != asked and not automatic and not capped:
            ignored.append(name)
    return ignored
