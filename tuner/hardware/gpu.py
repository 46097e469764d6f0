"""NVIDIA GPUs through NVML. Every reading is optional, and None where it is missing."""

import functools
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_bytes: int | None


@dataclass(frozen=True)
class Reading:
    used_bytes: int | None
    utilisation: float | None


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


@functools.cache
def _handles() -> dict[str, Any]:
    _optional(pynvml.nvmlInit)
    handles = {}
    for index in range(_optional(pynvml.nvmlDeviceGetCount) or 0):
        if handle := _optional(pynvml.nvmlDeviceGetHandleByIndex, index):
            handles[_optional(pynvml.nvmlDeviceGetUUID, handle) or str(index)] = handle
    return handles


def visible_gpus() -> list[Gpu]:
    """NVML ignores CUDA_VISIBLE_DEVICES, so it is applied here."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = None if setting is None else [w.strip() for w in setting.split(",") if w.strip()]
    gpus = []
    for index, (uuid, handle) in enumerate(_handles().items()):
        if wanted is None or any(w == str(index) or uuid.startswith(w) for w in wanted):
            memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
            name = _optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
            gpus.append(Gpu(uuid, name, memory and memory.total))
    return gpus


def driver_version() -> str | None:
    return _optional(pynvml.nvmlSystemGetDriverVersion) if _handles() else None


def read(gpu: Gpu) -> Reading:
    handle = _handles()[gpu.uuid]
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Reading(memory and memory.used, rates and rates.gpu / 100)


def load_from_others(gpu: Gpu, own_pids: Collection[int], since: float) -> float | None:
    """The share of the GPU that other processes took since a time of day."""
    handle = _handles()[gpu.uuid]
    samples = _optional(pynvml.nvmlDeviceGetProcessUtilization, handle, int(since * 1e6)) or []
    if not any(sample.pid in own_pids for sample in samples):
        return None  # in a container NVML's ids are the host's, and ours would count as others'
    peaks: dict[int, float] = {}
    for sample in samples:
        if sample.pid not in own_pids:
            peaks[sample.pid] = max(peaks.get(sample.pid, 0), sample.smUtil / 100)
    return min(sum(peaks.values()), 1.0)
