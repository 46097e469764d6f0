"""A comparison's result, as `tuner.compare` returns it and `--json` prints it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from tuner.core.comparison import JudgedBy
from tuner.core.decision import Speedup, Verdict
from tuner.core.metrics import LATENCY
from tuner.study.comparison import WORTHWHILE_GAIN, judge
from tuner.study.standings import Entrant, Standings
from tuner.workload.thinking import Level

_Z = 1.96


@dataclass(frozen=True)
class Wrong:
    source: str
    mistakes: list[str]
    is_new: bool  # The first model has more of this answer right.


@dataclass(frozen=True)
class ModelRow:
    name: str
    think: Level | None
    label: str
    seconds: float
    load_seconds: float
    memory_bytes: int | None
    right: int
    of: int
    share_low: float  # This is the 95% interval of the share that is right.
    share_high: float
    requests: int
    unfinished: str  # It says why the model didn't answer all requests.
    raised_context: int | None
    wrong: list[Wrong]
    noisy: bool  # Other programs slowed it, so its time is too long.


@dataclass(frozen=True)
class ModelChoice:
    """What a comparison found. The fields are the keys of `tune compare --json`."""

    study: str
    verdict: Verdict
    best: str
    think: Level | None
    speedup: Speedup
    judged_by: JudgedBy
    requests: int
    models: list[ModelRow]
    left_out: dict[str, str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def choice_of(standings: Standings) -> ModelChoice:
    best, entrants = standings.best(), standings.lineup.entrants
    silent = [each for each in entrants if not standings.answers(each)]
    gain = None if best == standings.first else standings.proven_gain(best)
    verdict = Verdict.UNCONFIRMED if is_open(standings) else Verdict.NO_GAIN
    return ModelChoice(
        study=standings.name,
        verdict=Verdict.FASTER if gain else verdict,
        best=best.name,
        think=best.think if best.thinks else None,
        speedup=gain or Speedup(1),
        judged_by=standings.question.judged_by,
        requests=standings.question.requests,
        models=[_row(standings, each) for each in entrants if each not in silent],
        left_out=standings.lineup.left_out | {str(e): _unfinished(standings, e) for e in silent},
    )


def is_open(standings: Standings) -> bool:
    """Whether running it again may show a faster model."""
    for entrant in standings.lineup.entrants:
        stopped = standings.stopped.get(entrant.key)
        is_out = (stopped and stopped.is_too_slow) or standings.why_hopeless(entrant)
        if not (standings.is_whole(entrant) or is_out):
            return True
        # Its times may hide a gain. Those of the first can't, and rounds prove one against it.
        may_win = entrant != standings.first and entrant in standings.no_worse()
        if may_win and entrant != standings.best() and standings.disturbed(entrant):
            return True
    challengers, best = standings.challengers(), standings.best()
    ahead = challengers[: challengers.index(best)] if best in challengers else challengers
    return not all(judge(standings.rounds(e), LATENCY).rules_out(WORTHWHILE_GAIN) for e in ahead)


def _row(standings: Standings, entrant: Entrant) -> ModelRow:
    answers, load = standings.answers(entrant), standings.loads[entrant.key]
    right, of = standings.right(entrant), standings.of(entrant)
    low, high = (
        _wilson(right / of, sum(bool(m.of) for m in standings.marks(entrant))) if of else (0, 1)
    )
    rows = zip(standings.lineup.sources, answers, standings.answers(standings.first), strict=False)
    return ModelRow(
        name=entrant.name,
        think=entrant.think if entrant.thinks else None,
        label=str(entrant),
        seconds=standings.seconds(entrant),
        load_seconds=load.seconds,
        memory_bytes=load.memory_bytes,
        right=right,
        of=of,
        share_low=low,
        share_high=high,
        requests=len(answers),
        unfinished=_unfinished(standings, entrant),
        raised_context=load.raised_context,
        wrong=[
            Wrong(source, own.mistakes, own.loses_to(first))
            for source, own, first in rows
            if any(mark.wrong for mark in own.marks.values())
        ],
        noisy=bool(standings.disturbed(entrant)),
    )


def _unfinished(standings: Standings, entrant: Entrant) -> str:
    if standings.is_whole(entrant):
        return ""
    if stopped := standings.stopped.get(entrant.key):
        return stopped.reason
    return standings.why_hopeless(entrant) or "the run was stopped"


def _wilson(share: float, requests: int) -> tuple[float, float]:
    """The fields of one answer often fail together, so only requests count as independent."""
    pull = _Z**2 / requests
    middle = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(middle - half, 0), min(middle + half, 1)
