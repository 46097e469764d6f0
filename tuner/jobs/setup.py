"""From the user's inputs to a private server with their model."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.cache import scratch_folder
from tuner.core.deadline import Deadline
from tuner.core.errors import NoPrivateServer
from tuner.core.locks import PROCESSORS, alone_on
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.hardware import gpu
from tuner.hardware.awake import awake
from tuner.hardware.machine import Machine, this_machine
from tuner.jobs.allocation import start_on_allocation
from tuner.measure.neighbour import Neighbour
from tuner.measure.placed import cards_of
from tuner.measure.rig import Rig
from tuner.ollama import conda
from tuner.ollama.abilities import buildable_types
from tuner.ollama.address import is_loopback, server_url
from tuner.ollama.catalog import Catalog
from tuner.ollama.client import Client
from tuner.ollama.devices import Device
from tuner.ollama.installation import Installation, find_installation
from tuner.ollama.server import Server
from tuner.ollama.sources import resolve_model
from tuner.ollama.variants import Variants
from tuner.ollama.workshop import Workshop
from tuner.study.records import Record
from tuner.workload.workload import Workload

# Every configuration has these, searched or not: other knobs and the guards depend on them.
ALWAYS_KNOWN = ("num_ctx", "quantization", "flash_attention")


@dataclass(frozen=True)
class Setup:
    installation: Installation
    machine: Machine
    rig: Rig
    gpu_ids: list[str] = field(default_factory=list)
    host: str | None = None  # the running server that is used in a private one's place

    def take_up_gpus_of(self, record: Record) -> None:
        """A study names the GPUs of its first worker, and each worker uses its own instead."""
        if record.gpu_ids != self.gpu_ids or record.settings != self.rig.settings:
            self.rig.own_gpus = dict(zip(record.gpu_ids, self.gpu_ids, strict=False))
            for name in {"gpus", "rocm_gpus"} & record.own.keys():
                if listed := record.own[name]:
                    self.rig.own_gpus[str(listed)] = str(self.rig.own_config([name])[name] or "")


@contextmanager
def private_ollama(
    program: str | Path | None,
    model: str | Path | None,
    workload: Workload,
    progress: Progress,
    deadline: Deadline,
    unload: bool = False,
    share: tuple[int, int] = (0, 1),
) -> Iterator[Setup]:
    """`share` is this worker's place among those that divide the GPUs, and their number."""
    with scratch_folder(progress, deadline) as scratch, awake(), ExitStack() as locks:
        installation = find_installation(program, progress)
        if installation.is_snap:
            why = "The snap's Ollama can't be started with a port and a store of the tuner's."
            raise NoPrivateServer(why, "Start it with `snap start ollama`, and run this again.")
        program, environment = installation.program, installation.environment
        with Server(program, scratch / "models", scratch / "home", deadline, environment) as server:
            progress.stage("Starting a private Ollama")
            installation, devices = start_on_allocation(server, installation, share, progress)
            store = Catalog(installation.store, server)
            workshop = Workshop(
                program, scratch, progress, deadline, environment | installation.settings
            )
            machine = _machine(installation, devices, progress)
            # A server notes the free memory as it starts, so it starts anew after a wait.
            used = [f"GPU {device.id}" for device in devices] or [PROCESSORS]
            locks.enter_context(alone_on(used, progress, deadline, server.stop))
            resolved = resolve_model(model, store, workshop)
            variants = Variants(resolved, store, workshop, buildable_types(server.version))
            rig = Rig(server, installation.settings, variants, workload)
            rig.allotted, rig.imposed = devices, installation.imposed
            _require_accepted(rig)
            with _neighbour(machine, devices, progress) as rig.neighbour:
                if rig.neighbour and rig.neighbour.settle(unload):
                    server.stop()
                yield Setup(installation, machine, rig, [card.id for card in cards_of(devices)])


def _require_accepted(rig: Rig) -> None:
    """A later Ollama may no longer read the manifests that the tuner writes."""
    try:
        rig.server.start(rig.settings)
        rig.server.client.show(rig.offer(rig.variants.model))
    except TrialFailed as failure:
        why = f"A private Ollama {rig.server.version} doesn't take the model: {failure}."
        raise NoPrivateServer(why, "Start your server, and run this again.") from failure


def _machine(installation: Installation, devices: list[Device], progress: Progress) -> Machine:
    """With the GPUs that Ollama will use. NVML numbers cards otherwise, and knows only NVIDIA's."""
    if not devices:
        machine = this_machine(gpu.visible_gpus(installation.settings.get("CUDA_VISIBLE_DEVICES")))
        if machine.gpus and installation.program.is_relative_to(conda.own_prefix()):
            progress.warn(
                f"This build of Ollama can't use your {machine.gpus[0].name}, so only the CPU "
                "is tuned. Install Ollama from https://ollama.com/download to use the GPU."
            )
        elif machine.gpus:
            progress.warn(
                f"Ollama doesn't find your {machine.gpus[0].name}, so only the CPU is tuned. "
                "Fixing that will gain far more: `tune diagnose` looks for the cause."
            )
        return machine
    gpus = []
    for device in devices:
        size = None if device.library == "metal" else device.total_bytes  # main memory, there
        by_uuid = device.library == "cuda" and not device.id.isdecimal()
        known = gpu.visible_gpus(device.id) if by_uuid else []
        gpus += known or [gpu.Gpu(device.id, device.name, size)]
    return this_machine(gpus)


@contextmanager
def _neighbour(
    machine: Machine, devices: list[Device], progress: Progress
) -> Iterator[Neighbour | None]:
    if not devices or not is_loopback((url := server_url()).host):
        yield None
        return
    with closing(Client(str(url), Deadline())) as client:
        yield Neighbour(client, machine.gpus, sum(d.total_bytes for d in devices), progress)
