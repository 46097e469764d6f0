"""The machines that the stand-in plays."""

import hashlib
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    name: str
    mib: int
    taken_mib: int  # by the driver and the desktop
    context_mib: int  # that a runner takes before its first buffer, and never logs
    gb_s: float  # achieved, as is the next
    tflops: float
    watts: int
    library: str = "CUDA"
    uuid: str = ""


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...]
    memory_gib: int = 64
    cores: int = 8
    memory_gb_s: float = 34
    bus_gb_s: float = 17
    load_gb_s: float = 2.5
    exchange_seconds: float = 260e-6  # for each layer, where cards work on it together
    has_vulkan: bool = False


def _cards(*cards):
    def uuid(index, card):
        text = hashlib.sha256(f"{index} {card.name}".encode()).hexdigest()
        parts = "-".join((text[:8], text[8:12], text[12:16], text[16:20], text[20:32]))
        return {"CUDA": f"GPU-{parts}", "ROCm": f"GPU-{text[:16]}", "Metal": "0"}[card.library]

    return tuple(replace(card, uuid=uuid(index, card)) for index, card in enumerate(cards))


_RTX_3070 = Card("NVIDIA GeForce RTX 3070", 8192, 640, 235, 372, 29, 220)
_RTX_3060 = Card("NVIDIA GeForce RTX 3060", 12288, 210, 215, 305, 21, 170)
_RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24564, 820, 395, 850, 135, 450)
_H100 = Card("NVIDIA H100 80GB HBM3", 81559, 480, 525, 1800, 270, 700)
_RADEON = Card("AMD Radeon RX 7900 XTX", 24560, 500, 280, 640, 48, 355, "ROCm")
_APPLE = Card("Apple M2 Max", 21845, 0, 0, 290, 9, 60, "Metal")
_SERVER = {"memory_gib": 1024, "cores": 48, "memory_gb_s": 150, "bus_gb_s": 40, "load_gb_s": 1.6}

MACHINES = {
    "cpu": Machine(()),
    "8gb": Machine(_cards(_RTX_3070), memory_gib=32),
    "24gb": Machine(_cards(_RTX_4090)),
    "pair": Machine(_cards(_RTX_3060, _RTX_4090), bus_gb_s=7),
    "4xh100": Machine(_cards(*[_H100] * 4), **_SERVER, exchange_seconds=150e-6),
    "8xh100": Machine(_cards(*[_H100] * 8), **_SERVER, exchange_seconds=190e-6),
    "4xh100-vulkan": Machine(_cards(*[_H100] * 4), **_SERVER, has_vulkan=True),
    "emulated": Machine(_cards(replace(_RTX_3070, name="Emulated", gb_s=2, tflops=0.03))),
    "amd-pair": Machine(_cards(_RADEON, _RADEON)),
    "apple": Machine(_cards(_APPLE), memory_gib=32, memory_gb_s=110, bus_gb_s=200),
}
