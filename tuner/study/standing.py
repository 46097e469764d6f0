"""How a study's trials stand against each other, and against its limits."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

from tuner.core.evidence import Evidence
from tuner.core.metrics import LATENCY, MEMORY, OBJECTIVES, THROUGHPUT, Metric
from tuner.core.outcome import Sample, Status, Trial
from tuner.study.records import Record, Repeat

TIE = 1.03  # figures this close don't earn a second point on the front


class Standing:
    """Reads, and stores nothing."""

    def __init__(self, record: Record, evidence: Evidence) -> None:
        self.record, self.evidence = record, evidence
        self.space, self.objective = record.space, OBJECTIVES[record.objective]
        self.trials: list[Trial] = []  # by number, so the baseline is the first
        self.repeats: list[Repeat] = []
        self._paces: tuple[int, dict[str, float]] = -1, {}  # and for how many repeats
        self._costs: dict[tuple[int, str], float] = {}
        self.revision = 0  # of the evidence
        self._reconsider()

    @property
    def searched(self) -> int:
        return sum(trial.searched for trial in self.trials)

    @property
    def only_speed_counts(self) -> bool:
        """Then a slow call can't be a winner's."""
        alone = self.record.job.clients == 1 and not self.evidence.limits.requirements
        return alone and self.objective in (LATENCY, THROUGHPUT)

    def trial(self, number: int) -> Trial:
        return next(trial for trial in self.trials if trial.number == number)

    def baseline_samples(self) -> dict[str, list[Sample]]:
        """By seat."""
        first = self.trials[0]
        assert first.outcome.sample
        samples = defaultdict(list, {first.seat: [first.outcome.sample]})
        for repeat in self.repeats:
            if repeat.of == first.number:
                samples[repeat.seat].append(repeat.sample)
        return dict(samples)

    def pace(self, seat: str) -> float:
        """How many times as long the baseline takes there as where the study began."""
        if self._paces[0] != len(self.repeats):
            samples = self.baseline_samples()
            own = {name: geometric_mean(s.seconds for s in samples[name]) for name in samples}
            first = own[self.trials[0].seat]
            self._paces = len(self.repeats), {name: own[name] / first for name in own}
        return self._paces[1].get(seat, 1.0)

    def cost(self, trial: Trial, metric: Metric | None = None) -> float:
        """Of a timed trial, at the pace of the study's first seat. By default, in the objective."""
        metric = metric or self.objective
        if (key := (trial.number, metric.name)) not in self._costs:
            assert trial.outcome.sample
            self._costs[key] = metric.cost([trial.outcome.sample])
        return self._costs[key] / (self.pace(trial.seat) if metric.timed else 1)

    def strain(self, trial: Trial) -> float:
        """Above 1 where it misses a requirement."""
        requirements = self.evidence.limits.requirements
        return max((r.strain(self.cost(trial, r.metric)) for r in requirements), default=0)

    def refusal(self, trial: Trial) -> tuple[Status, str] | None:
        """Why a timed trial may not win."""
        if refusal := self.evidence.refusal(trial.config):
            return refusal
        missed = (r.breach(self.cost(trial, r.metric)) for r in self.evidence.limits.requirements)
        return (Status.OVER_LIMIT, words) if (words := "; ".join(filter(None, missed))) else None

    def admitted(self) -> list[Trial]:
        """The trials that may win as things stand, best first; if none may, the baseline."""
        for trial in self.trials:
            if trial.number not in self._admits:
                timed = bool(trial.outcome.sample)
                self._admits[trial.number] = timed and self.evidence.admits(trial.config)
        found = [t for t in self.trials if self._admits[t.number] and self.strain(t) <= 1]
        return sorted(found, key=self.cost) or self.trials[:1]

    def with_same_answers(self, *, or_unexamined: bool = False) -> list[Trial]:
        """The timed trials that only a requirement could keep from winning."""
        evidence, found = self.evidence, []
        for trial in (trial for trial in self.trials if trial.outcome.sample):
            status, _ = evidence.refusal(trial.config) or (Status.OVER_LIMIT, "")
            examined = or_unexamined or not evidence.awaits_guard(trial.config)
            if status is Status.OVER_LIMIT and examined:
                found.append(trial)
        return found

    def front(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those that no other beats in latency, throughput, memory and the objective at once."""
        metrics = LATENCY, THROUGHPUT, MEMORY, self.objective
        costs = {trial.number: [self.cost(trial, m) for m in metrics] for trial in trials}

        def covers(one: Trial, other: Trial, slack: float) -> bool:
            pairs = zip(costs[one.number], costs[other.number], strict=True)
            return all(own <= theirs * slack for own, theirs in pairs)

        front: list[Trial] = []
        for trial in sorted(trials, key=lambda t: (self.cost(t), costs[t.number])):
            if not any(covers(kept, trial, TIE) for kept in front):
                front.append(trial)
        return front

    def _reconsider(self) -> None:
        """After a change in the evidence."""
        self.revision += 1
        self._admits: dict[int, bool] = {}
