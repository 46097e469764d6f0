"""What a line of a log can say, whatever its wording."""

from dataclasses import dataclass
from typing import TypeVar

from tuner.core.values import Config
from tuner.ollama.devices import Device
from tuner.ollama.service_kind import Kind

WEIGHTS, CACHE, COMPUTE = "weights", "cache", "compute"


class Event:
    pass


E = TypeVar("E", bound=Event)


class Events(list[Event]):
    def of(self, kind: type[E]) -> list[E]:
        return [event for event in self if isinstance(event, kind)]

    def last(self, kind: type[E]) -> E | None:
        return next((event for event in reversed(self) if isinstance(event, kind)), None)


# The server


@dataclass(frozen=True)
class Configured(Event):
    variables: dict[str, str]


@dataclass(frozen=True)
class Listening(Event):
    address: str
    version: str


@dataclass(frozen=True)
class Installed(Event):
    kind: Kind


@dataclass(frozen=True)
class DeviceFound(Event):
    device: Device | None  # None where the server says that it has only the CPU


@dataclass(frozen=True)
class DiscoveryFailed(Event):
    words: str


@dataclass(frozen=True)
class InvalidVariable(Event):
    name: str
    value: str


# What the scheduler decides before it launches a runner


class SchedulerChoice(Event):
    pass


@dataclass(frozen=True)
class OneGpuChosen(SchedulerChoice):
    id: str | None  # None where the choice is passed on to the runner
    requested: int | None  # the request's main_gpu


@dataclass(frozen=True)
class LayersPlanned(SchedulerChoice):
    requested: int
    total: int
    placed: int


@dataclass(frozen=True)
class FlashRefused(SchedulerChoice):
    by_model: bool


class OneSlotOnly(SchedulerChoice):
    pass


# A load


@dataclass(frozen=True)
class Launched(Event):
    engine: str
    weights: str  # the blob's digest, or the path
    settings: Config
    draft_tokens: int = 0
    on_one_gpu: bool = False
    layers_requested: int | None = None


class Loading(Event):
    """Only a load in progress says these."""


@dataclass(frozen=True)
class LayersAsked(Loading):
    requested: int
    total: int


@dataclass(frozen=True)
class Committed(Loading):
    settings: Config


@dataclass(frozen=True)
class FreeMemory(Loading):
    id: str
    library: str
    bytes: int


@dataclass(frozen=True)
class Threads(Loading):
    used: int
    processors: int | None


@dataclass(frozen=True)
class Fitted(Loading):
    """One device's part, in llama-server's plan for a mixture of experts."""

    label: str
    overflowing: int  # layers whose experts are elsewhere


@dataclass(frozen=True)
class TensorSplit(Loading):
    devices: int


@dataclass(frozen=True)
class Reserved(Loading):
    """Ollama's own account of a buffer, which is all that its engine gives."""

    part: str
    label: str
    bytes: int


class Allocating(Event):
    """llama.cpp says these for each model that it sets up, in the order in which they stand."""


@dataclass(frozen=True)
class UsingDevice(Allocating):
    label: str
    name: str
    bus: str


@dataclass(frozen=True)
class ReadingTensors(Allocating):
    mapped: bool


@dataclass(frozen=True)
class Offloaded(Allocating):
    placed: int
    total: int


class ContextMade(Allocating):
    pass


@dataclass(frozen=True)
class Buffer(Allocating):
    part: str
    name: str
    bytes: int


@dataclass(frozen=True)
class CacheMade(Allocating):
    bytes: int
    type: str | None  # None for a recurrent state


@dataclass(frozen=True)
class Flash(Allocating):
    on: bool


@dataclass(frozen=True)
class Stated(Event):
    """A knob's value, from the line that the knob names."""

    settings: Config


class WarmingUp(Event):
    pass


@dataclass(frozen=True)
class Drafter(Event):
    kind: str  # or "none"


@dataclass(frozen=True)
class Ready(Event):
    seconds: float | None


@dataclass(frozen=True)
class RunnersCounted(Event):
    count: int


# Requests


@dataclass(frozen=True)
class Served(Event):
    """A request for text."""

    ended: float
    seconds: float
    status: int


@dataclass(frozen=True)
class PromptCut(Event):
    sent: int
    kept: int


@dataclass(frozen=True)
class PromptRead(Event):
    tokens: int  # that weren't in the cache


@dataclass(frozen=True)
class PromptSaved(Event):
    """The previous prompt was copied to main memory, while a request waited."""

    seconds: float


@dataclass(frozen=True)
class InvalidOption(Event):
    name: str


# Trouble


@dataclass(frozen=True)
class Complaint(Event):
    words: str


@dataclass(frozen=True)
class GpuLost(Event):
    words: str


class LoadStalled(Event):
    pass


@dataclass(frozen=True)
class RunnerGone(Event):
    how: str


class KilledForMemory(Event):
    pass
