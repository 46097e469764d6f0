"""A recorded sweep: each configuration's true cost, and the noise in the order it came."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev

from benchmarks.search.pace import paces
from tuner.core.outcome import Drift, GpuShare, Status
from tuner.core.profile import PROBED_SHARE, WorkloadProfile
from tuner.core.values import Config
from tuner.hardware.machine import Machine
from tuner.knobs import config as configs
from tuner.search.priors import Priors
from tuner.space.space import Space
from tuner.storage.schema import load
from tuner.study.evidence import DEFAULT_MAX_DRIFT
from tuner.study.identity import Identity
from tuner.study.records import Record

FOLDER = Path(__file__).with_name("landscapes")
# In live runs, one paired round in nine had a timing that was far off.
STALL_SHARE = 0.05


@dataclass(frozen=True)
class Point:
    status: Status
    load: float
    prompt: float = math.inf
    token: float = math.inf
    placed: int | None = None  # layers on GPUs
    shares: tuple[GpuShare, ...] = ()
    probe: tuple[float, float] = (PROBED_SHARE, 1)  # of the prompt's time and a token's


@dataclass(frozen=True)
class Landscape:
    name: str
    record: Record
    points: dict[str, Point]  # by Space.identity
    drifts: dict[str, tuple[Drift, float]]  # by lossy changes, with the seconds it took
    restart: float
    builds: dict[str, float]
    noise: list[tuple[float, float]]  # log factors on the prompt's time and a token's
    stall_share: float = 0.0  # of the timings
    priors: Priors | None = None  # These are the record's own by default.

    @property
    def noise_size(self) -> float:
        """The standard deviation of a call's log time, the machine's wandering included."""
        own = self.point(self.record.space.baseline).prompt / self.seconds(
            self.record.space.baseline
        )
        return stdev(own * prompt + (1 - own) * token for prompt, token in self.noise)

    def point(self, config: Config) -> Point:
        space = self.record.space
        if space.identity(config) not in self.points:
            # Confirmation took a change back to Ollama's own batch, which is a large one.
            config = config | {"num_batch": max(filter(None, space.choices["num_batch"]))}
        return self.points[space.identity(config)]

    def seconds(self, config: Config) -> float:
        point = self.point(config)
        return point.prompt + point.token * (self.record.profile.answer_tokens - 1)

    def drift(self, config: Config) -> tuple[Drift, float]:
        return self.drifts[configs.key(configs.lossy_changes(config, self.record.space.baseline))]

    def ranking(self) -> list[Config]:
        """Those that keep the answers, fastest first."""
        kept = [c for c in distinct(self.record.space) if self.seconds(c) < math.inf]
        kept = [c for c in kept if self.drift(c)[0].mean_kl <= DEFAULT_MAX_DRIFT]
        return sorted(kept, key=self.seconds)

    def best(self) -> Config:
        return self.ranking()[0]

    def slowed(self, factor: float) -> "Landscape":
        """Each call takes this many times as long, and the loads stay as they are."""
        points = {
            name: replace(point, prompt=point.prompt * factor, token=point.token * factor)
            for name, point in self.points.items()
        }
        profile = self.record.profile
        profile = replace(profile, call_seconds=profile.call_seconds * factor)
        return replace(self, points=points, record=replace(self.record, profile=profile))

    def flattened(self, gains: dict[str, float] | None = None) -> "Landscape":
        """Every configuration as fast as the baseline, but for a factor on changing some knobs."""
        space = self.record.space
        own, points = self.point(space.baseline), dict(self.points)
        for config in distinct(space):
            if configs.key(configs.lossy_changes(config, space.baseline)) not in self.drifts:
                continue  # it crashed, and so has no drift
            changed = configs.changes(space.resolved(config), space.resolved(space.baseline))
            gain = math.prod(factor for name, factor in (gains or {}).items() if name in changed)
            points[space.identity(config)] = replace(
                own, prompt=own.prompt / gain, token=own.token / gain
            )
        return replace(self, points=points)


def distinct(space: Space) -> list[Config]:
    found = {space.identity(c): c for c in space.configs() if space.can_run(c)}
    return list((found | {space.identity(space.baseline): space.baseline}).values())


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.jsonl"))


def read_lines(name: str) -> list[dict]:
    return list(map(json.loads, (FOLDER / f"{name}.jsonl").read_text().splitlines()))


def read(name: str) -> Landscape:
    header, *lines = read_lines(name)
    record = record_of(load(Space, header["space"]), load(WorkloadProfile, header["job"]), header)
    space, visits = record.space, [line for line in lines if "changes" in line]

    def identity(visit: dict) -> str:
        return space.identity(space.baseline | visit["changes"])

    timed = [visit for visit in visits if "prompt" in visit]
    for visit in (visit for visit in timed if "short_prompt" in visit):
        visit["probe"] = tuple(visit[f"short_{part}"] / visit[part] for part in ("prompt", "token"))
    settings = [space.resolved(space.baseline | visit["changes"]) for visit in timed]
    for part in ("prompt", "token"):
        logs = [math.log(visit[part]) for visit in timed]
        # A simulated machine's pace is steady, and its cliffs would be taken for wandering.
        found = [0.0] * len(logs) if name.startswith("simulated") else paces(settings, logs)
        for visit, pace in zip(timed, found, strict=True):
            visit[part], visit[f"{part} pace"] = visit[part] / math.exp(pace), pace
    grouped = defaultdict(list)
    for visit in visits:
        grouped[identity(visit)].append(visit)
    points = {name: _point(group) for name, group in grouped.items()}
    noise = []
    for visit in visits:
        point, repeats = points[identity(visit)], len(grouped[identity(visit)])
        if repeats > 1 and "prompt" in visit:
            # A sample is nearer to a mean that includes it than to the truth.
            widen = math.sqrt(repeats / (repeats - 1))
            prompt, token = (
                visit[f"{part} pace"] + widen * math.log(visit[part] / getattr(point, part))
                for part in ("prompt", "token")
            )
            noise.append((prompt, token))
    drifts = {
        configs.key(line["drift_of"]): (
            Drift(line["divergences"], line["same_top_token"], exhausted=True),
            line["seconds"],
        )
        for line in lines
        if "drift_of" in line
    }
    restart = median([visit["restart"] for visit in visits if visit["restart"]] or [0])
    return Landscape(
        name, record, points, drifts, restart, header["build_seconds"], noise, STALL_SHARE
    )


def _point(visits: list[dict]) -> Point:
    loads = fmean([visit["load"] for visit in visits if visit["load"]] or [0])
    seen = {
        "placed": visits[0].get("placed"),
        "shares": tuple(GpuShare(*share) for share in visits[0].get("shares", [])),
    }
    if timed := [visit for visit in visits if "prompt" in visit]:
        prompt, token = (geometric_mean(v[part] for v in timed) for part in ("prompt", "token"))
        seen |= {"probe": timed[0]["probe"]} if "probe" in timed[0] else {}
        return Point(Status.MEASURED, loads, prompt, token, **seen)
    return Point(Status(visits[0]["status"]), loads, **seen)


def record_of(space: Space, profile: WorkloadProfile, header: dict) -> Record:
    cores = header["cores"]
    counts = [
        value or 0 for value in [*space.choices.get("num_gpu", []), space.defaults.get("num_gpu")]
    ]
    return Record(
        identity=Identity(model=""),
        model=header["model"],
        layers=header.get("layers") or max(*counts, 1),
        source=None,
        program="",
        store="",
        ollama_version=header["ollama"],
        machine=Machine("", header["machine"], cores, cores, 0, [], None),
        settings={},
        own=space.baseline,
        prompts=[],
        client_options={},
        think=None,
        profile=profile,
        space=space,
    )
