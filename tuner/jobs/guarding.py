"""Setting up the guard for a study on the private server."""

import functools

from tuner.core.config import Config
from tuner.core.progress import Progress
from tuner.jobs.options import Options
from tuner.jobs.setup import Setup
from tuner.measure.answers import run_check
from tuner.measure.drift import DriftMeter
from tuner.measure.guard import Guard, blind_warning
from tuner.ollama.abilities import why_no_drift
from tuner.space.space import Space
from tuner.study.study import Study


def guard_for(study: Study, setup: Setup, options: Options, progress: Progress) -> Guard:
    rig, job, limits = setup.rig, study.record.job, options.limits()
    blind = why_no_drift(rig.server.version)
    if blind and limits.max_drift is not None:
        progress.warn(blind_warning(blind))
    study.resume(limits, blind)
    guard = Guard(
        study.evidence,
        study.save_evidence,
        _references(study.space, setup),
        lambda reference: DriftMeter(rig, reference, job),
        progress,
        functools.partial(run_check, options.check, rig, job) if options.check else None,
    )
    # Now, so that a command that can't run is found before the search.
    if not guard.passes_check(study.space.baseline):
        progress.warn("The answer with your current settings fails your check. So may all others.")
    return guard


def _references(space: Space, setup: Setup) -> list[Config]:
    """Most precise first, with a full-precision cache where that loads."""
    baseline = space.baseline
    precise = baseline | ({"num_gpu": 0} if space.slow_gpu and "num_gpu" in baseline else {})
    if setup.rig.settings.get("OLLAMA_KV_CACHE_TYPE", "f16").lower() != "f16":
        precise["kv_cache_type"] = "f16"
    # Larger weights need a placement of their own.
    placement: Config = {"num_gpu": -1} if precise.get("num_gpu") else {}
    *better, _ = setup.rig.variants.most_precise_first()
    fitting = [name for name, model in better if model.weights.size < setup.machine.free_bytes()]
    references = [precise | placement | {"quantization": name} for name in fitting]
    return [*references, precise, *([] if precise == baseline else [baseline])]
