"""What llama.cpp set up in one load: the model, and any draft model.

llama-server first sets the model up in pretence, to see what fits. No single line marks where
one set-up ends, so that a lost line can't pass one's figures off as another's.
"""

import math
import re
from dataclasses import dataclass

from tuner.core.sizing import MIB
from tuner.ollama.log import events as e

ALL_AS_ONE = "Meta()"  # under a tensor split; its sizes are one card's
_HOST = re.compile(r"CPU|BLAS|AMX|.*_Host")
_ORDER = (e.UsingDevice, e.ReadingTensors, e.Offloaded, e.WEIGHTS, e.ContextMade)
_LATER, _LAST = len(_ORDER), len(_ORDER) + 1


@dataclass(frozen=True)
class Held:
    """Bytes on one device."""

    weights: int  # the model's own
    total: int | None  # with caches, compute buffers and any draft model


@dataclass(frozen=True)
class Projection:
    """The bytes that llama-server expects to need beside the weights."""

    cache: int
    compute: int  # on the GPU that needs most
    gpus: int
    projector: int = 0


def is_host(buffer: str) -> bool:
    return bool(_HOST.match(buffer))


class Allocation(e.Events):
    def sizes(self, part: str) -> dict[str, int]:
        """By device, with "" for main memory."""
        sizes: dict[str, int] = {}
        for buffer in self.buffers(part):
            device = "" if is_host(buffer.name) else re.sub(r"_[A-Za-z]+$", "", buffer.name)
            sizes[device] = sizes.get(device, 0) + buffer.bytes
        return sizes

    def buffers(self, part: str) -> list[e.Buffer]:
        found = [buffer for buffer in self.of(e.Buffer) if buffer.part == part]
        # A compute buffer is logged again whenever it is reserved anew.
        return list({b.name: b for b in found}.values()) if part == e.COMPUTE else found

    @property
    def is_real(self) -> bool:
        return any(self.sizes(e.WEIGHTS).values()) or any(self.sizes(e.CACHE).values())

    @property
    def caches(self) -> dict[str, int] | None:
        """None unless the buffers add up to the totals that are logged beside them."""
        sizes, made = self.sizes(e.CACHE), self.of(e.CacheMade)
        if ALL_AS_ONE in sizes:
            return sizes if len(self.buffers(e.CACHE)) == len(made) else None
        total = sum(cache.bytes for cache in made)
        rounding = 0.01 * MIB * (len(made) + len(self.buffers(e.CACHE)))
        agree = math.isclose(sum(sizes.values()), total, rel_tol=0.001, abs_tol=rounding)
        return sizes if made and agree else None

    @property
    def is_on_cpu(self) -> bool:
        return self.caches is not None and not self.devices

    @property
    def devices(self) -> set[str]:
        """That hold a part of the model. One with only a compute buffer just helps the CPU."""
        return (self.sizes(e.WEIGHTS).keys() | self.sizes(e.CACHE).keys()) - {""}

    @property
    def weights(self) -> dict[str, int] | None:
        """On each device. None where one that plainly holds some has no line for them."""
        sizes = {device: size for device, size in self.sizes(e.WEIGHTS).items() if device}
        if not sizes:
            return {} if self.is_on_cpu else None
        # The last device may hold the output layer alone, which has no cache.
        computing = [device for device in self.sizes(e.COMPUTE) if device]
        return sizes if self.devices | set(computing[-1:]) <= sizes.keys() else None

    def total_on(self, device: str) -> int | None:
        # A model's own draft heads get a context, and no weights.
        has_weights = any(_stage(event) <= _ORDER.index(e.WEIGHTS) for event in self)
        weights, caches = self.weights if has_weights else {}, self.caches
        compute = self.sizes(e.COMPUTE)
        if weights is None or caches is None or (device in self.devices and device not in compute):
            return None
        return sum(sizes.get(device, 0) for sizes in (weights, caches, compute))


def allocations(events: e.Events) -> list[Allocation]:
    """Those that took memory, the model's first."""
    found, reached = [Allocation()], -1
    for event in events.of(e.Allocating):
        stage = _stage(event)
        opener = stage < _LATER and stage != _ORDER.index(e.WEIGHTS)
        if stage < reached and (opener or (reached == _LAST and not isinstance(event, e.Flash))):
            found.append(Allocation())
            reached = stage
        found[-1].append(event)
        reached = max(reached, stage)
    real = [allocation for allocation in found if allocation.is_real]
    # Ollama's own engine, and an excerpt, have a count of layers and no buffers.
    return real or (found if len(found) == 1 and not found[0].of(e.Buffer) else [])


def held(models: list[Allocation]) -> dict[str, Held] | None:
    if not models or (weights := models[0].weights) is None:
        return None
    found = {}
    for device, size in weights.items():
        totals = [model.total_on(device) for model in models]
        found[device] = Held(size, None if None in totals else sum(filter(None, totals)))
    return found


def _stage(event: e.Event) -> int:
    kind = event.part if isinstance(event, e.Buffer) else type(event)
    return _LAST if kind == e.COMPUTE else _ORDER.index(kind) if kind in _ORDER else _LATER
