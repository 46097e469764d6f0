"""NVIDIA GPUs through NVML. Every reading is optional, and None where it is missing."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pynvml

# NVML's bits for a clock that is held down. The others mean idle, or a clock set on purpose.
_THROTTLES = {"power": 0x4 | 0x80, "heat": 0x20 | 0x40, "hardware": 0x8}


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_bytes: int | None


@dataclass(frozen=True)
class Reading:
    used_bytes: int | None = None
    utilisation: float | None = None
    watts: float | None = None
    throttled: tuple[str, ...] | None = None
    processes: dict[int, int | None] | None = None  # the bytes of each


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):  # under WSL a name can be garbage
        return None


@functools.cache
def _cards() -> list[dict[str, Any]]:
    """By UUID, the handles of each card: its own, or those of its MIG slices."""
    _optional(pynvml.nvmlInit)
    cards = []
    for index in range(_optional(pynvml.nvmlDeviceGetCount) or 0):
        card = _optional(pynvml.nvmlDeviceGetHandleByIndex, index)
        handles = [card]
        if card and (_optional(pynvml.nvmlDeviceGetMigMode, card) or [0])[0]:
            count = _optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0
            get = pynvml.nvmlDeviceGetMigDeviceHandleByIndex
            handles = [_optional(get, card, number) for number in range(count)]
        cards.append(
            {_optional(pynvml.nvmlDeviceGetUUID, h) or str(index): h for h in handles if h}
        )
    return cards


def uuid_of(selector: str, bus: str) -> str | None:
    """For a card as CUDA knows it. CUDA and NVML number cards in different orders."""
    if not selector.isdecimal():
        return next((card.uuid for card in visible_gpus(selector)), None)
    cards = _cards()
    if len(cards) > 1:
        at_bus = _optional(pynvml.nvmlDeviceGetHandleByPciBusId, bus) if bus else None
        index = _optional(pynvml.nvmlDeviceGetIndex, at_bus) if at_bus else None
        cards = [] if index is None else cards[index : index + 1]
    uuids = [uuid for card in cards for uuid in card]
    return uuids[0] if len(uuids) == 1 else None  # MIG slices share a bus


def _handle(gpu: Gpu) -> Any:
    return next((card[gpu.uuid] for card in _cards() if gpu.uuid in card), None)


def allocation(variables: Mapping[str, str]) -> str | None:
    """The GPUs that may be used, as CUDA_VISIBLE_DEVICES lists them, or None for all."""
    if (setting := variables.get("CUDA_VISIBLE_DEVICES")) is not None:
        return setting
    given = (variables.get("SLURM_STEP_GPUS") or variables.get("SLURM_JOB_GPUS") or "").split(",")
    # Slurm numbers the node's cards. Where it hides the others, NVML sees only those given.
    if not all(word.isdecimal() for word in given) or len(given) >= len(_cards()):
        return None
    return ",".join(uuid for n, card in enumerate(_cards()) if str(n) in given for uuid in card)


def visible_gpus(setting: str | None = None) -> list[Gpu]:
    """NVML ignores CUDA_VISIBLE_DEVICES, so it is applied here. `setting` stands in for it."""
    setting = allocation(os.environ) if setting is None else setting
    handles = {uuid: handle for card in _cards() for uuid, handle in card.items()}
    uuids = list(handles) if setting is None else []
    for word in (word.strip() for word in (setting or "").split(",")):
        if word.isdecimal():
            named = [uuid for card in _cards()[int(word) :][:1] for uuid in card][:1]
        else:
            # Ollama calls a MIG slice GPU-…, where NVML says MIG-….
            named = [uuid for uuid in handles if word[4:] and uuid[4:].startswith(word[4:])]
        if len(named) != 1:
            break  # as CUDA does, at the first entry that names no device
        uuids += named
    gpus = []
    for uuid in dict.fromkeys(uuids):
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handles[uuid])
        name = _optional(pynvml.nvmlDeviceGetName, handles[uuid]) or "NVIDIA GPU"
        gpus.append(Gpu(uuid, name, memory and memory.total))
    return gpus


def driver_version() -> str | None:
    return _optional(pynvml.nvmlSystemGetDriverVersion) if _cards() else None


def read(gpu: Gpu) -> Reading:
    if not (handle := _handle(gpu)):
        return Reading()
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if reasons is None:
        reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    running = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return Reading(
        memory and memory.used,
        rates.gpu / 100 if rates and rates.gpu <= 100 else None,  # WSL can give any number
        milliwatts and milliwatts / 1000,
        None if reasons is None else tuple(n for n, bits in _THROTTLES.items() if reasons & bits),
        None if running is None else {process.pid: process.usedGpuMemory for process in running},
    )


def free_bytes(gpu: Gpu) -> int | None:
    handle = _handle(gpu)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle) if handle else None
    return memory.free if memory else None


def load_from_others(gpu: Gpu, own_pids: Collection[int], since: float) -> float | None:
    """The share of the GPU that other processes took since a time of day."""
    if not (handle := _handle(gpu)):
        return None
    samples = _optional(pynvml.nvmlDeviceGetProcessUtilization, handle, int(since * 1e6)) or []
    if not any(sample.pid in own_pids for sample in samples):
        return None  # in a container NVML's ids are the host's, and ours would count as others'
    peaks: dict[int, float] = {}
    for sample in samples:
        if sample.pid not in own_pids and sample.smUtil <= 100:
            peaks[sample.pid] = max(peaks.get(sample.pid, 0), sample.smUtil / 100)
    return min(sum(peaks.values()), 1.0)
