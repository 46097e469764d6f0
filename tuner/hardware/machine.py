"""What a study's timings depend on in the machine."""

import platform
from collections import Counter
from dataclasses import dataclass

import psutil

from tuner.hardware import cpu, gpu


@dataclass(frozen=True)
class Machine:
    system: str
    cpu: str
    cores: int
    threads: int
    memory_gib: int
    gpus: list[gpu.Gpu]
    driver: str | None

    def describe(self) -> str:
        parts = [self.system, self.cpu, f"{self.cores} cores", f"{self.memory_gib} GiB"]
        parts = parts if self.cores else parts[:1]  # a remote server's hardware is unknown
        counts = Counter(card.name for card in self.gpus)
        parts += [f"{count}× {name}" if count > 1 else name for name, count in counts.items()]
        return ", ".join(parts + ([f"driver {self.driver}"] if self.driver else []))

    def free_bytes(self) -> int:
        """The most that a model could take, over main memory and GPUs."""
        return psutil.virtual_memory().available + sum(g.memory_bytes or 0 for g in self.gpus)


def this_machine(gpus: list[gpu.Gpu] | None = None) -> Machine:
    """`gpus` replaces those that NVML shows."""
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        cpu=cpu.name(),
        cores=cpu.cores(),
        threads=cpu.threads(),
        memory_gib=round(psutil.virtual_memory().total / 2**30),
        gpus=gpu.visible_gpus() if gpus is None else gpus,
        driver=gpu.driver_version(),
    )
