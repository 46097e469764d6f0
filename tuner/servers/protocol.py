"""What a study asks of a server, whoever started it."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import psutil

from tuner.core.deadline import Deadline
from tuner.core.values import Config
from tuner.hardware.gpu import Gpu
from tuner.hardware.resource_monitor import ResourceMonitor
from tuner.models.variants import Variants
from tuner.ollama.client import Client
from tuner.ollama.installation import Installation
from tuner.ollama.log.history import History
from tuner.ollama.model import Model
from tuner.ollama.runner_config import RunnerConfig
from tuner.ollama.service import Service
from tuner.servers.gpu_contention import GpuContention
from tuner.servers.gpus import StudyGpus
from tuner.servers.read_back import Loaded
from tuner.workload.request import Request
from tuner.workload.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a server can do. Callers ask this, and never which class it is."""

    can_restart: bool  # and so run with other variables
    can_build_weights: bool  # the model's files are in reach, to be read and quantized
    can_set_parameters: bool  # in the model, for requests that can't send options
    can_fill_context: bool  # that call can take many minutes
    is_shared: bool  # other people may be using it


class Server(Protocol):
    """An Ollama server with the user's model, ready for their workload."""

    settings: dict[str, str]  # the variables that a configuration's own are added to
    loaded: Loaded | None

    @property
    def traits(self) -> Traits: ...

    @property
    def client(self) -> Client:
        """Another one after each restart."""

    @property
    def version(self) -> str: ...

    @property
    def deadline(self) -> Deadline: ...

    @property
    def variants(self) -> Variants: ...

    @property
    def workload(self) -> Workload: ...

    @property
    def settings_from(self) -> str: ...

    @property
    def runner_config(self) -> RunnerConfig: ...

    @property
    def installation(self) -> Installation | None:
        """What the tuner starts it from, if the tuner does."""

    @property
    def service(self) -> Service | None:
        """The user's own server, where it can be seen on this machine."""

    @property
    def contention(self) -> GpuContention | None:
        """Another server that may take the same GPUs."""

    def own_config(self, names: list[str]) -> Config:
        """What the user runs today."""

    def load(
        self, config: Config, *, fresh: bool = True, warm_up_seconds: float = math.inf
    ) -> AbstractContextManager[Loaded]:
        """Load a configuration, and read back what really runs.

        Unless `fresh`, one that is loaded already is kept. A timeout or a crash in the block
        releases the server, which may be stuck.
        """

    def request(self, loaded: Loaded, what: Request | str, **options: Any) -> dict[str, Any]:
        """A call as the user's client makes it, except that a long prompt is refused, not cut."""

    def offer(self, model: Model) -> str:
        """The name under which the server has the model."""

    def release(self) -> None:
        """Forget what is loaded, and give the memory back where it is ours to give."""

    def take_up_gpus(self, study: StudyGpus) -> None:
        """From now on, the GPUs that a study names stand for this server's own."""

    def monitor(self, gpus: Sequence[Gpu]) -> ResourceMonitor:
        """For whatever else goes on while a sample is timed."""

    def processes(self) -> list[psutil.Process]:
        """Empty where they can't be seen."""

    def log_position(self) -> int:
        """The log's present end, for `history`."""

    def history(self, since: int = 0) -> History:
        """Empty where the log can't be read."""
