"""The GPUs that a server's log names, and what a load put on each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.outcome import GpuShare

SIZE = r"(\d{1,15}\.?\d*) ?([KMGT]i|)B"
_UNITS = {"": 1, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+ MiB)")
_ENGINE_BUFFER = re.compile(
    r'msg="(model weights|kv cache|compute graph)" device=(\S+) size="(.*?)"'
)
_USING = re.compile(r"using device (\S+) \(.*\) \(([\w:.]+)\) - ")
_HOST = re.compile(r"CPU|BLAS|AMX|.*_Host")
_ALL_AS_ONE = "Meta()"  # under a tensor split; its sizes are one card's


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    library: str  # cuda, rocm, metal or vulkan
    label: str  # as in CUDA0; empty before 0.12
    bus: str
    total_bytes: int
    free_bytes: int

    @property
    def short_id(self) -> str:
        """CUDA takes the start of a UUID for the whole."""
        return self.id[:12] if self.library == "cuda" else self.id


def devices_found(log: str) -> list[Device]:
    """What the server saw as it started, in the order in which it numbers them."""
    devices = []
    for line in re.findall(r'msg="inference compute".*', log):
        get = defaultdict(str, fields_of(line)).__getitem__
        if get("library").lower() not in ("", "cpu"):
            devices.append(
                Device(
                    id=get("id"),
                    name=get("description") or get("name") or get("library"),
                    library=get("library").lower(),
                    label=get("name") if get("description") else "",
                    bus=get("pci_id"),
                    total_bytes=bytes_in(get("total")),
                    free_bytes=bytes_in(get("available")),
                )
            )
    return sorted(devices, key=lambda device: (device.library, _number(device.label)))


def real_loads(log: str) -> list[str]:
    """The model's load, then any draft model's. llama-server's trial fits allocate nothing."""
    parts = log.split("loading model tensors")
    return [part for part in parts if re.search(r"model buffer size = +(?!0\.00)\d", part)]


def shares(log: str, devices: Sequence[Device]) -> tuple[GpuShare, ...]:
    """Empty where the log has no sizes, or one that no known device matches."""
    sizes: list[tuple[str, bool, int]] = []
    for part in real_loads(log):
        computes = {}  # logged again whenever it is reserved anew
        for label, kind, size in _BUFFER.findall(part):
            if kind == "compute":
                computes[label] = label, False, bytes_in(size)
            else:
                sizes.append((label, kind == "model", bytes_in(size)))
        sizes += computes.values()
    if not sizes:
        latest = {(label, kind): size for kind, label, size in _ENGINE_BUFFER.findall(log)}
        sizes = [(label, "weights" in kind, bytes_in(s)) for (label, kind), s in latest.items()]
    totals: dict[Device, list[int]] = defaultdict(lambda: [0, 0])
    for label, is_weights, size in sizes:
        if _HOST.match(label):
            continue
        if not (holders := _holders(label.partition("_")[0], log, devices)):
            return ()
        for device in holders:
            totals[device][0] += size * is_weights
            totals[device][1] += size
    return tuple(
        GpuShare(device.id, device.name, totals[device][0], totals[device][1], device.free_bytes)
        for device in devices
        if totals[device][0]
    )


def _holders(label: str, log: str, devices: Sequence[Device]) -> Sequence[Device]:
    if label == _ALL_AS_ONE or len(devices) == 1:
        return devices
    # A runner that is given some of the devices numbers them anew.
    bus = dict(_USING.findall(log)).get(label)
    alone = re.findall(r'single GPU for llama-server model".* id=(\S+)', log)
    return (
        [device for device in devices if device.id in alone[-1:]]
        or [device for device in devices if device.bus == bus]
        or [device for device in devices if device.label == label]
    )[:1]


def _number(label: str) -> int:
    return int(label[len(label.rstrip("0123456789")) :] or 0)


def fields_of(line: str) -> dict[str, str]:
    return {name: text.strip('"') for name, text in re.findall(r'([\w.]+)=("[^"]*"|\S*)', line)}


def bytes_in(text: str) -> int:
    match = re.match(SIZE, text)
    return round(float(match[1]) * _UNITS[match[2]]) if match else 0
