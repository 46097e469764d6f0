"""What is known in a comparison of models. Nothing here reads or writes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from statistics import fmean

from tuner.core.decision import Round, Speedup
from tuner.core.metrics import LATENCY
from tuner.core.outcome import Sample, Timing
from tuner.hardware.machine import Machine
from tuner.study.comparison import NOTABLE_GAIN, SMALLEST_GAIN, Judgement, judge
from tuner.study.identity import Identity
from tuner.workload.thinking import Level
from tuner.workload.workload import Source

FEWEST_ANSWERS = 5  # No model is dropped sooner.
CLEAR_GAIN = 1.5  # Models are timed in turn, and a quiet machine's pace doesn't change this much.
_BY_CHANCE = 0.05


@dataclass(frozen=True)
class Question:
    """The record of a comparison. Models may be added to it later."""

    identity: Identity
    judged_by: str  # This is "check", "expected" or "agreement".
    judge: str  # This is the hash of the check and the known answers.
    prompts: list[Source]
    requests: int  # Each model is to answer these many.
    machine: Machine


@dataclass(frozen=True)
class Entrant:
    name: str
    digest: str
    think: Level | None = None  # With None, the requests are sent as they are.
    thinks: bool = False  # The model can think, so its level is worth naming.

    @property
    def key(self) -> str:
        return f"{self.digest} {self.think}"

    def __str__(self) -> str:
        level = (
            {True: "on", False: "off"}[self.think] if isinstance(self.think, bool) else self.think
        )
        return f"{self.name}, think {level}" if self.thinks and level else self.name


@dataclass(frozen=True)
class Lineup:
    """A run has begun with these. The first is the user's present model."""

    entrants: list[Entrant]
    left_out: dict[str, str]  # It has the reason for each name.


@dataclass(frozen=True)
class Load:
    entrant: str
    seconds: float
    memory_bytes: int | None
    raised_context: int | None = None


@dataclass(frozen=True)
class Answered:
    entrant: str
    source: str
    seconds: float
    weight: float
    tokens: int
    interference: float
    right: int
    of: int
    mistakes: list[str] = field(default_factory=list)  # These hold the user's text.
    # Other models are held against these hashes of the first one's fields and values.
    values: dict[str, str] = field(default_factory=dict)
    is_prose: bool = False


@dataclass(frozen=True)
class Stopped:
    """An entrant failed, or outlasted all patience. The next run tries it again."""

    entrant: str
    reason: str
    is_too_slow: bool = False


@dataclass(frozen=True)
class Duel:
    entrant: str
    round: Round


Entry = Lineup | Load | Answered | Stopped | Duel


class Standings:
    def __init__(self, name: str, question: Question) -> None:
        self.name, self.question = name, question
        self.lineup = Lineup([], {})
        self.updated = datetime.now(UTC)
        self.loads: dict[str, Load] = {}
        self.stopped: dict[str, Stopped] = {}
        self._answers: dict[str, list[Answered]] = defaultdict(list)
        self._rounds: dict[str, list[Round]] = defaultdict(list)

    def add(self, entry: Entry) -> None:
        match entry:
            case Lineup():
                self.lineup, self.stopped = entry, {}
                for rounds in self._rounds.values():  # A busy machine's would outvote later ones.
                    rounds[:] = [r for r in rounds if not any(s.noisy for s in r.samples)]
            case Load():
                self.loads.setdefault(entry.entrant, entry)
            case Answered():
                self._answers[entry.entrant].append(entry)
            case Stopped():
                self.stopped[entry.entrant] = entry
            case Duel():
                self._rounds[entry.entrant].append(entry.round)

    @property
    def first(self) -> Entrant:
        return self.lineup.entrants[0]

    @property
    def has_text(self) -> bool:
        return any(each.mistakes for answers in self._answers.values() for each in answers)

    def answers(self, entrant: Entrant) -> list[Answered]:
        return self._answers[entrant.key]

    def rounds(self, entrant: Entrant) -> list[Round]:
        return self._rounds[entrant.key]

    def is_whole(self, entrant: Entrant) -> bool:
        return len(self.answers(entrant)) >= self.question.requests

    def right(self, entrant: Entrant) -> int:
        return sum(each.right for each in self.answers(entrant))

    def of(self, entrant: Entrant) -> int:
        return sum(each.of for each in self.answers(entrant))

    def seconds(self, entrant: Entrant) -> float:
        """The mean of a request. From a part of them, it is scaled by the first model's times."""
        own, first = self.answers(entrant), self.answers(self.first)
        return mean_seconds(own) * mean_seconds(first) / mean_seconds(first[: len(own)])

    def no_worse(self) -> list[Entrant]:
        """The fastest is first. One that has nothing right is no choice, whatever the first has."""
        least, (first, *others) = max(self.right(self.first), 1), self.lineup.entrants
        good = [each for each in others if self.is_whole(each) and self.right(each) >= least]
        return sorted([first, *good], key=self.seconds) if self.is_whole(first) else [first]

    def challengers(self) -> list[Entrant]:
        *faster, _ = self.no_worse()[: self.no_worse().index(self.first) + 1]
        return [e for e in faster if self.seconds(self.first) > SMALLEST_GAIN * self.seconds(e)]

    def best(self) -> Entrant:
        return next((each for each in self.challengers() if self.proven_gain(each)), self.first)

    def proven_gain(self, entrant: Entrant) -> Speedup | None:
        """A large gain shows request by request, and a small one needs paired rounds."""
        found = self._by_request(self.first, entrant)
        # A few runaway answers can cost more than all the others gain, and pass for stalls.
        ratio = self.seconds(self.first) / self.seconds(entrant)
        if found.is_faster and CLEAR_GAIN < (found.speedup.low or 0) < ratio:
            return replace(found.speedup, ratio=min(ratio, found.speedup.ratio))
        found = judge(self.rounds(entrant), LATENCY)
        return found.speedup if found.is_faster else None

    def why_hopeless(self, entrant: Entrant) -> str:
        """Why the rest of its answers can't make it the best, or nothing."""
        own, first = self.answers(entrant), self.answers(self.first)
        if len(own) < FEWEST_ANSWERS or self.is_whole(entrant) or not self.is_whole(self.first):
            return ""
        gaps = [a.right - b.right for a, b in zip(own, first, strict=False) if a.right != b.right]
        wins = sum(gap > 0 for gap in gaps)
        by_chance = sum(math.comb(len(gaps), n) for n in range(wins + 1)) / 2 ** len(gaps)
        mistakes = self.of(entrant) - self.right(entrant)
        # One that can't catch up but is close goes on, since its price may be worth knowing.
        if mistakes > self.of(self.first) - self.right(self.first) and by_chance < _BY_CHANCE:
            return f"it can't get as many right as {self.first}"
        leader = self.no_worse()[0]
        if mean_seconds(own) < NOTABLE_GAIN * mean_seconds(self.answers(leader)[: len(own)]):
            return ""
        is_slower = self._by_request(entrant, leader).is_faster
        return f"it is slower than {leader}" if is_slower else ""

    def _by_request(self, before: Entrant, after: Entrant) -> Judgement:
        pairs = zip(self.answers(before), self.answers(after), strict=False)
        samples = ([as_sample(a.seconds, a.interference) for a in pair] for pair in pairs)
        return judge([Round(0, old, new) for old, new in samples], LATENCY)


def mean_seconds(answers: list[Answered]) -> float:
    return fmean([each.seconds for each in answers], [each.weight for each in answers])


def as_sample(seconds: float, interference: float) -> Sample:
    """Only its time counts, because a model that is done in fewer tokens has earned that."""
    return Sample([Timing(seconds, seconds, 0, 1)], 1, interference=interference)
