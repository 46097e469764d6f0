"""One search on one landscape, and how good its recommendation is as time goes by."""

import functools
import itertools
from dataclasses import dataclass, field
from pathlib import Path

import optuna

from benchmarks.search import landscape as landscapes
from benchmarks.search import table
from benchmarks.search.plain import plain_search
from benchmarks.search.replay import Replay, Tuner
from tuner.core.outcome import Outcome
from tuner.core.progress import Progress
from tuner.core.values import Config

NEAR = 0.03
TRIALS = 50

# It is a recorded landscape's name, or a table with the tokens of its prompt and answer.
Source = str | tuple[Path, int, int]


@functools.cache
def read(source: Source) -> landscapes.Landscape:
    return landscapes.read(source) if isinstance(source, str) else table.read(*source)


@dataclass
class Course:
    """After each trial: the clock, and how much slower than the best the recommendation is."""

    steps: list[tuple[float, float]] = field(default_factory=list)

    @property
    def seconds_to_near(self) -> float:
        """For a search that never came near, this is its end, and so a lower bound."""
        return next((clock for clock, regret in self.steps if regret <= NEAR), self.steps[-1][0])

    @property
    def regret(self) -> float:
        return self.steps[-1][1]

    def regret_at(self, seconds: float) -> float:
        return [self.steps[0], *(step for step in self.steps if step[0] <= seconds)][-1][1]


class _Umpire(Progress):
    def __init__(self, replay: Replay) -> None:
        self.replay, self.course, self.tuner = replay, Course(), None
        self._best = replay.landscape.seconds(replay.landscape.best())

    def note(self, text: str) -> None:
        """The search tells of each trial as it ends."""
        self.recommend(self.tuner.leader)

    def recommend(self, config: Config) -> None:
        regret = self.replay.landscape.seconds(config) / self._best - 1
        self.course.steps.append((self.replay.now, regret))


def _tune(umpire: _Umpire, seed: int) -> None:
    """Its last step is the winner of the whole job."""
    umpire.tuner = tuner = Tuner(umpire.replay, progress=umpire)
    umpire.note("")
    umpire.recommend(tuner.study.trial(tuner.run(TRIALS).winner).config)


def _plain_tpe(umpire: _Umpire, seed: int) -> None:
    replay, loaded = umpire.replay, None
    space = replay.landscape.record.space
    replay.now += replay.landscape.seconds(space.baseline)  # Both begin with one plain call.

    def call(config: Config) -> Outcome:
        nonlocal loaded
        reload, loaded = config != loaded, config
        return replay.attempt(config, whole_answer=True, seed=replay.loads, reload=reload)

    bests = plain_search(space, call, replay, optuna.samplers.TPESampler(seed=seed))
    for best in itertools.islice(bests, TRIALS):
        umpire.recommend(best)


RUNNERS = {"tune": _tune, "plain TPE": _plain_tpe}


def race(source: Source, runner: str, seed: int) -> Course:
    umpire = _Umpire(Replay(read(source), seed))
    RUNNERS[runner](umpire, seed)
    return umpire.course
