"""Setting up the guard for a study on the private server."""

import functools

from tuner.commands.options import Options
from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.quality.cosine import CosineMeter
from tuner.quality.drift import DriftMeter
from tuner.quality.guard import Guard
from tuner.quality.user_check import run_check
from tuner.space.space import Space
from tuner.storage.repository import Repository


def guard_for(
    repository: Repository, setup: ServerSetup, options: Options, progress: Progress
) -> Guard:
    study = repository.study
    profile = study.record.profile
    meter = CosineMeter if profile.embeds else DriftMeter
    return Guard(
        study.evidence,
        repository.save_evidence,
        _references(study.space, setup),
        lambda reference: meter(setup.server, reference, profile),
        progress,
        functools.partial(run_check, options.check, setup.server, profile)
        if options.check
        else None,
    )


def _references(space: Space, setup: ServerSetup) -> list[Config]:
    """Most precise first, with a full-precision cache where that loads."""
    baseline = space.baseline
    precise = baseline | ({"num_gpu": 0} if space.slow_gpu and "num_gpu" in baseline else {})
    if setup.server.settings.get("OLLAMA_KV_CACHE_TYPE", "f16").lower() != "f16":
        precise["kv_cache_type"] = "f16"
    # Larger weights need a placement of their own.
    placement: Config = {"num_gpu": -1} if precise.get("num_gpu") else {}
    *better, _ = setup.server.variants.most_precise_first()
    fitting = [name for name, model in better if model.weights.size < setup.machine.free_bytes()]
    references = [precise | placement | {"quantization": name} for name in fitting]
    return [*references, precise, *([] if precise == baseline else [baseline])]
