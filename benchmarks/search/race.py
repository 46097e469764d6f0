"""One search on one landscape, and how good its recommendation is as time goes by."""

import functools
import itertools
import math
from dataclasses import dataclass, field
from unittest import mock

import optuna

from benchmarks.search import landscape as landscapes
from benchmarks.search.plain import plain_search
from benchmarks.search.replay import Replay, Tuner
from tuner.core.outcome import Outcome
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.search import probes, search

NEAR = 0.03
CLOSE, FEW_LOADS = 0.05, 12
TRIALS = 50
MAX_TRIALS = 100  # for a search that is not near the best after TRIALS


@dataclass
class Course:
    """After each trial: the clock, and how much slower than the best the recommendation is."""

    steps: list[tuple[float, float]] = field(default_factory=list)
    restarts: int = 0
    crashes: int = 0
    early_regret: float = math.inf  # after FEW_LOADS timed loads, repeats included

    @property
    def seconds_to_near(self) -> float:
        return next((clock for clock, regret in self.steps if regret <= NEAR), math.inf)

    @property
    def seconds_at_least(self) -> float:
        """The same, with the search's end for one that never came near."""
        return min(self.seconds_to_near, self.steps[-1][0])

    def regret_after(self, trials: int) -> float:
        return self.steps[:trials][-1][1]

    def regret_at(self, seconds: float) -> float:
        return [self.steps[0], *(step for step in self.steps if step[0] <= seconds)][-1][1]


class _Finished(Exception):
    pass


class _Umpire(Progress):
    def __init__(self, replay: Replay) -> None:
        self.replay, self.course, self.tuner = replay, Course(), None
        self._best = replay.landscape.seconds(replay.landscape.best())

    def note(self, text: str) -> None:
        """The search tells of each trial as it ends."""
        self.recommend(self.tuner.search.ranked()[0].config)

    def recommend(self, config: Config) -> None:
        course, replay = self.course, self.replay
        course.steps.append((replay.now, replay.landscape.seconds(config) / self._best - 1))
        if replay.loads <= FEW_LOADS:
            course.early_regret = course.steps[-1][1]
        if len(course.steps) <= TRIALS:
            course.restarts, course.crashes = replay.restarts, replay.crashes
        if len(course.steps) >= TRIALS and course.seconds_to_near < math.inf:
            raise _Finished


def _tune(umpire: _Umpire, seed: int, *, informed: bool = True, sampler: str = "guided") -> None:
    umpire.tuner = Tuner(umpire.replay, informed=informed, progress=umpire)
    umpire.note("")
    umpire.tuner.search.run(MAX_TRIALS, sampler, seed)


def _tune_without(constant: str, umpire: _Umpire, seed: int, owner: object = search) -> None:
    with mock.patch.object(owner, constant, 10**6):
        _tune(umpire, seed)


def _plain(sampler: type[optuna.samplers.BaseSampler], umpire: _Umpire, seed: int) -> None:
    replay, loaded = umpire.replay, None

    def call(config: Config) -> Outcome:
        nonlocal loaded
        reload, loaded = config != loaded, config
        return replay(config, whole_answer=True, reload=reload)

    bests = plain_search(replay.landscape.record.space, call, replay, sampler(seed=seed))
    for best in itertools.islice(bests, MAX_TRIALS):
        umpire.recommend(best)


RUNNERS = {
    "tune": _tune,
    "tune, uninformed": functools.partial(_tune, informed=False),
    "plain TPE": functools.partial(_plain, optuna.samplers.TPESampler),
    "random": functools.partial(_plain, optuna.samplers.RandomSampler),
}
LEVERS = {
    "tune, never abandoning": functools.partial(_tune_without, "HOPELESS"),
    "tune, never re-timing": functools.partial(_tune_without, "RETIME_EVERY"),
    "tune, never repeating": functools.partial(_tune_without, "REPEAT_EVERY"),
    "tune, never probing": functools.partial(_tune_without, "MIN_PROMPT_TOKENS", owner=probes),
    "tune --sampler tpe": functools.partial(_tune, sampler="tpe"),
}
read = functools.cache(landscapes.read)


def race(name: str, runner: str, seed: int) -> Course:
    umpire = _Umpire(Replay(read(name), seed))
    try:
        (RUNNERS | LEVERS)[runner](umpire, seed)
    except _Finished:
        return umpire.course
    return umpire.course
