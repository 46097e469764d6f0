"""Setting up the guard for a study on the private server."""

import functools
from dataclasses import dataclass

from tuner.commands.options import Options
from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.outcome import Drift
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.quality.cosine import CosineMeter
from tuner.quality.drift import DriftMeter
from tuner.quality.guard import Guard, Judge, Meter
from tuner.quality.referee import Referee
from tuner.quality.sanity import why_nonsense
from tuner.quality.scorer import Scorer
from tuner.space.space import Space
from tuner.storage.repository import Repository
from tuner.study.evidence import Test
from tuner.workload.known_answers import doubt_about
from tuner.workload.workload import Workload


def scorer_for(
    options: Options, workload: Workload, deadline: Deadline, progress: Progress
) -> Scorer:
    scorer = Scorer(workload.given, options.check, deadline)
    if "think" in options.spec and not scorer:
        raise BadInput(
            "Drift can't tell what thinking is worth. To search `think`, give known answers as "
            "`expected`, or a test of the answers with --check."
        )
    for doubt in filter(None, [*workload.doubts, doubt_about(workload.given)]):
        progress.warn(doubt)
    return scorer


def guard_for(
    repository: Repository,
    setup: ServerSetup,
    referee: Referee,
    why_harmful: Judge,
    progress: Progress,
) -> Guard:
    study = repository.study
    profile = study.record.profile
    meter = CosineMeter if profile.embeds else DriftMeter
    space = study.space

    def sanity(config: Config) -> str:
        own = space.cured(space.baseline)
        return why_nonsense(setup.server, study.record.profile_for(config), own, config)

    judges: dict[Test, Judge] = {Test.OTHER_MODELS: why_harmful}
    if not profile.embeds:
        judges[Test.SANITY] = sanity
        judges[Test.VALUES] = referee.why_other_values
    for judge in referee.scorer.judges:
        judges[Test(judge)] = functools.partial(referee.why_fewer_right, judge)
    return Guard(
        study.evidence,
        repository.add,
        _references(space, setup),
        lambda reference: _CuredMeter(meter(setup.server, space.cured(reference), profile), space),
        progress,
        judges,
    )


@dataclass(frozen=True)
class _CuredMeter:
    """A meter that doesn't wait for the baseline's slow faults."""

    meter: Meter
    space: Space

    def prepare(self, positions: int) -> None:
        self.meter.prepare(positions)

    def measure(self, config: Config, positions: int) -> Drift:
        is_baseline = config == self.space.baseline
        return self.meter.measure(self.space.cured(config) if is_baseline else config, positions)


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
