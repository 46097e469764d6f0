"""From the user's inputs to a private server with their model, and a space to search on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tuner.core.cache import exclusive
from tuner.core.deadline import Deadline
from tuner.core.errors import TunerError
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.hardware.machine import Machine, this_machine
from tuner.measure.rig import Rig
from tuner.measure.survey import Survey
from tuner.ollama import conda
from tuner.ollama.abilities import buildable_types, require_supported
from tuner.ollama.installation import Installation, find_installation
from tuner.ollama.server import Server, scratch_folder
from tuner.ollama.sources import resolve_model
from tuner.ollama.store import Store
from tuner.ollama.variants import COMMON_TYPES, Variants
from tuner.ollama.workshop import Workshop
from tuner.space.candidates import Facts, derive
from tuner.space.space import Space
from tuner.space.spec import Spec
from tuner.workload.workload import Workload

# Every configuration has these, searched or not: other knobs and the guards depend on them.
ALWAYS_KNOWN = ("num_ctx", "quantization", "flash_attention")


@dataclass(frozen=True)
class Setup:
    installation: Installation
    machine: Machine
    rig: Rig


@contextmanager
def private_ollama(
    program: str | Path | None,
    model: str | Path | None,
    workload: Workload,
    progress: Progress,
    deadline: Deadline,
) -> Iterator[Setup]:
    with exclusive(progress), scratch_folder() as scratch:
        installation, machine = find_installation(program, progress), this_machine()
        if machine.gpus and installation.program.is_relative_to(conda.own_prefix()):
            progress.warn(
                f"This build of Ollama can't use your {machine.gpus[0].name}, so only the CPU "
                "is tuned. Install Ollama from https://ollama.com/download to use the GPU."
            )
        store = Store(installation.store, users=True)
        workshop = Workshop(installation.program, scratch, progress, deadline)
        with Server(installation.program, scratch / "models", scratch / "home", deadline) as server:
            progress.stage("Starting a private Ollama")
            try:
                server.start(installation.settings)
            except TrialFailed as failure:
                raise TunerError(f"{failure}\nName a working Ollama with --ollama.") from failure
            require_supported(server.version)
            resolved = resolve_model(model, store, workshop)
            variants = Variants(resolved, store, workshop, buildable_types(server.version))
            yield Setup(
                installation, machine, Rig(server, installation.settings, variants, workload)
            )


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
    )
    return derive(spec, facts)
