"""From the user's inputs to a private server with their model, and a space to search on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.core.cache import scratch_folder
from tuner.core.config import Config, Value
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.locks import PROCESSORS, alone_on
from tuner.core.outcome import Outcome, Status, TrialFailed
from tuner.core.progress import Progress
from tuner.core.quantization import bits
from tuner.core.sizing import Sizing
from tuner.estimate import weights
from tuner.estimate.edges import edges
from tuner.estimate.fit import Fit
from tuner.hardware import gpu
from tuner.hardware.awake import awake
from tuner.hardware.machine import Machine, this_machine
from tuner.measure.headroom import Headroom
from tuner.measure.neighbour import Neighbour
from tuner.measure.placed import cards_of, sized
from tuner.measure.rig import Rig
from tuner.measure.survey import Survey
from tuner.ollama import conda
from tuner.ollama.abilities import buildable_types, require_supported
from tuner.ollama.address import is_loopback, server_url
from tuner.ollama.client import Client
from tuner.ollama.devices import Device, devices_found
from tuner.ollama.installation import Installation, find_installation
from tuner.ollama.server import Server
from tuner.ollama.sources import resolve_model
from tuner.ollama.store import Store
from tuner.ollama.variants import COMMON_TYPES, Variants
from tuner.ollama.workshop import Workshop
from tuner.space.candidates import Facts, derive, roomy_context
from tuner.space.space import Space
from tuner.space.spec import Spec
from tuner.study.records import Record
from tuner.workload.workload import Workload

# Every configuration has these, searched or not: other knobs and the guards depend on them.
ALWAYS_KNOWN = ("num_ctx", "quantization", "flash_attention")
_SIZED = ("num_ctx", "num_parallel", "flash_attention", "kv_cache_type")
_CHOSEN_BY = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "ROCR_VISIBLE_DEVICES"}


@dataclass(frozen=True)
class Setup:
    installation: Installation
    machine: Machine
    rig: Rig
    gpu_ids: list[str] = field(default_factory=list)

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
        if (allocated := gpu.allocation(os.environ)) is not None:
            settings = installation.settings | {"CUDA_VISIBLE_DEVICES": allocated}
            installation = replace(installation, settings=settings)
        store = Store(installation.store, users=True)
        workshop = Workshop(installation.program, scratch, progress, deadline)
        with Server(installation.program, scratch / "models", scratch / "home", deadline) as server:
            progress.stage("Starting a private Ollama")
            devices = _start(server, installation)
            if share[1] > 1:
                settings = installation.settings | _share_of(devices, *share)
                source = f"{installation.settings_from} and --workers"
                installation = replace(installation, settings=settings, settings_from=source)
                devices = _start(server, installation)
            machine = _machine(installation, devices, progress)
            # A server notes the free memory as it starts, so it starts anew after a wait.
            used = [f"GPU {device.id}" for device in devices] or [PROCESSORS]
            locks.enter_context(alone_on(used, progress, deadline, server.stop))
            resolved = resolve_model(model, store, workshop)
            variants = Variants(resolved, store, workshop, buildable_types(server.version))
            rig = Rig(server, installation.settings, variants, workload)
            with _neighbour(machine, devices, progress) as rig.neighbour:
                if rig.neighbour and rig.neighbour.settle(unload):
                    server.stop()
                yield Setup(installation, machine, rig, [card.id for card in cards_of(devices)])


def _start(server: Server, installation: Installation) -> list[Device]:
    try:
        server.start(installation.settings)
    except TrialFailed as failure:
        raise TunerError(f"{failure}\nName a working Ollama with --ollama.") from failure
    require_supported(server.version)
    return devices_found(server.log_start())


def _share_of(devices: list[Device], place: int, workers: int) -> dict[str, str]:
    """The variable that gives a worker its part of the GPUs."""
    devices = [d for d in devices if d.library == devices[0].library and d.library in _CHOSEN_BY]
    if not (each := len(devices) // workers):
        raise BadInput(
            f"--workers {workers} needs an NVIDIA or AMD GPU for each, and Ollama may use "
            f"{len(devices)}. Lower it; on other machines, run the same command with one --storage."
        )
    parts = [devices[start : start + each] for start in range(0, each * workers, each)]
    if len(kinds := {" + ".join(device.name for device in part) for part in parts}) > 1:
        raise BadInput(
            f"Workers must have like GPUs, and these would get {' and '.join(sorted(kinds))}. "
            f"Name like ones in {_CHOSEN_BY[devices[0].library]}, or drop --workers."
        )
    return {_CHOSEN_BY[devices[0].library]: ",".join(device.id for device in parts[place])}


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
        known = gpu.visible_gpus(device.id) if device.library == "cuda" else []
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


def gather_variants(variants: Variants, spec: Spec, pull: bool | None) -> list[str]:
    """The quantizations that the space will hold. Named ones must be at hand or buildable."""
    asked = spec.get("quantization", [])
    if asked == "auto":
        variants.offer_pulls(COMMON_TYPES, pull)
        return variants.common()
    named = [str(choice) for choice in asked if choice is not None]
    variants.offer_pulls(named, pull)
    for choice in named:
        variants.admit(choice)
    return named


def derive_space(
    setup: Setup, spec: Spec, found: Survey, server_changes: bool
) -> tuple[Space, list[str]]:
    variants, job = setup.rig.variants, found.job
    header = variants.model.header
    sizing = _sizing(setup, spec, found)
    facts = Facts(
        baseline=found.baseline,
        defaults=found.loaded.effective,
        prompt_tokens=max(job.prompt_tokens),
        context_needed=job.context_needed,
        context_floor=job.context_floor,
        trained_context=header.number("context_length") or 2**20,
        layers=header.number("block_count") + 1,
        cores=setup.machine.cores,
        threads=setup.machine.threads,
        quantizations=variants.common(),
        abilities=found.loaded.abilities,
        held_by_client=frozenset(setup.rig.workload.client_options),
        server_changes=server_changes,
        clients=job.clients,
        engine=found.loaded.engine,
        gpu_ids=tuple(card.id for card in cards_of(found.loaded.devices)),
        sizing=sizing,
        edges=_edges(setup, sizing, found) if sizing else {},
    )
    return derive(spec, facts)


def _sizing(setup: Setup, spec: Spec, found: Survey) -> Sizing | None:
    variants, loaded, job = setup.rig.variants, found.loaded, found.job
    if not loaded.devices or not (own := sized(variants.model.header)):
        return None
    asked = spec.get("quantization", [])
    kinds = variants.common() if asked == "auto" else [str(kind) for kind in asked if kind]
    # Weights that aren't built yet have their source's fingerprint.
    sizes, unbuilt = {variants.own: own[1]}, variants.fingerprint("")
    for kind in kinds:
        at_hand = kind == variants.own or not bits(kind) or variants.fingerprint(kind) != unbuilt
        if at_hand and (known := sized(variants.get(kind).header)):
            sizes[kind] = known[1]
        elif bits(kind):
            sizes[kind] = weights.from_shape(own[0], kind)
    cards = cards_of(loaded.devices)
    return Sizing(own[0], sizes, cards, loaded.engine, max(job.prompt_tokens), job.answer_tokens)


def _edges(setup: Setup, sizing: Sizing, found: Survey) -> dict[str, list[Value]]:
    loaded, job = found.loaded, found.job
    ran: Config = {name: loaded.effective.get(name) for name in _SIZED}
    fit = Fit(sizing, ran)
    memory = Headroom(setup.rig, job, found.baseline, setup.machine.gpus).memory(loaded)
    fit.observe(found.baseline, Outcome(Status.MEASURED, effective=loaded.effective, memory=memory))
    roomy = roomy_context(job.context_needed, sizing.shape.trained_context or 2**20)
    baseline = found.baseline | {"num_ctx": loaded.context}
    return edges(fit, baseline, max(roomy, job.context_floor), job.context_floor)
