"""All that is known of a study, and how its trials stand. It reads and writes nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import geometric_mean

from tuner.core.decision import Decision
from tuner.core.metrics import LATENCY, MEMORY, OBJECTIVES, THROUGHPUT, Metric
from tuner.core.outcome import PASSING, Sample, Status, Trial
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.study.eligibility import Ruling, rule_on_trial
from tuner.study.evidence import Evidence, Limits
from tuner.study.records import ModelSource, Record, Repeat, Texts

TIE = 1.03  # figures this close don't earn a second point on the front
WITH_SAME_ANSWERS = (Status.MEASURED, Status.OVER_LIMIT, Status.SMALLER_CONTEXT)
_NAMING_CONTEXTS = ("num_ctx", "env.OLLAMA_CONTEXT_LENGTH")


@dataclass
class _Derived:
    """Worked out on demand, and dropped when the evidence or a machine's pace changes."""

    inputs: tuple[int, int] = (-1, -1)
    paces: dict[str, float] = field(default_factory=dict)
    rulings: dict[int, Ruling] = field(default_factory=dict)
    admitted: tuple[int, list[Trial]] | None = None  # and among how many trials


class Study:
    def __init__(self, name: str, record: Record) -> None:
        self.name = name
        self.record = record
        self.space = record.space
        self.objective = OBJECTIVES[record.objective]
        self.trials: list[Trial] = []  # by number, so the baseline is the first
        self.repeats: list[Repeat] = []
        self.running: list[Config] = []  # what workers are timing now
        self.abandoned: list[Config] = []  # of trials whose worker died or was stopped
        self.evidence = Evidence(record.space.baseline)
        self.revision = 0  # of the evidence
        self.exhausted_within = 0  # the budget under which the search ran out of configurations
        self.last_decision: Decision | None = None  # verdict.py says whether it still stands
        self.model_sources: dict[str, ModelSource] = {}  # by variant
        self.texts: Texts | None = None
        self.out = ""  # the folder that holds the winner's files
        self.updated = datetime.now(UTC)
        self.machine_id = ""  # where this process times its trials
        self._costs: dict[tuple[int, str], float] = {}
        self._memo = _Derived()

    @property
    def searched(self) -> int:
        return sum(trial.searched for trial in self.trials)

    @property
    def only_speed_counts(self) -> bool:
        """Then a slow call can't be a winner's."""
        alone = self.record.profile.clients == 1 and not self.evidence.limits.requirements
        return alone and self.objective in (LATENCY, THROUGHPUT)

    def least_context(self, limits: Limits | None = None) -> int:
        """What a winner must hold: all that the user has, unless they named a length."""
        identity, own = self.record.identity, self.trials[0].context or 0
        asked = [identity.space.get(name) for name in _NAMING_CONTEXTS]
        sizes = [str(size) for listed in asked if isinstance(listed, list) for size in listed]
        named = min([own, *(int(size) for size in sizes if size.isdecimal())])
        return min(
            (limits or self.evidence.limits).min_context or identity.min_context or named, own
        )

    def trial(self, number: int) -> Trial:
        return next(trial for trial in self.trials if trial.number == number)

    def baseline_samples(self) -> dict[str, list[Sample]]:
        """By the machine that took them."""
        first = self.trials[0]
        assert first.outcome.sample
        samples = defaultdict(list, {first.machine_id: [first.outcome.sample]})
        for repeat in self.repeats:
            if repeat.of == first.number:
                samples[repeat.machine_id].append(repeat.sample)
        return dict(samples)

    def pace(self, machine_id: str) -> float:
        """How many times as long the baseline takes there as where the study began."""
        return self._derived().paces.get(machine_id, 1.0)

    def cost(self, trial: Trial, metric: Metric | None = None) -> float:
        """Of a timed trial, at the first machine's pace. By default, in the objective."""
        metric = metric or self.objective
        if (name := (trial.number, metric.name)) not in self._costs:
            assert trial.outcome.sample
            self._costs[name] = metric.cost([trial.outcome.sample])
        return self._costs[name] / (self.pace(trial.machine_id) if metric.timed else 1)

    def constraint_ratio(self, trial: Trial) -> float:
        """Above 1 where it misses a requirement."""
        requirements = self.evidence.limits.requirements
        return max(
            (r.constraint_ratio(self.cost(trial, r.metric)) for r in requirements), default=0
        )

    def ruling(self, trial: Trial) -> Ruling:
        """As users see it. An unexamined trial is called so only where it would otherwise lead."""
        ruling = self._ruling(trial)
        if ruling.pending and not ruling.is_refusal:
            best = self.admitted()[0]
            if self.cost(trial) <= self.cost(best) or self.constraint_ratio(best) > 1:
                return Ruling(Status.UNGUARDED, "its drift is not measured yet", pending=True)
        return ruling

    def admitted(self) -> list[Trial]:
        """The trials that may win as things stand, best first; if none may, the baseline."""
        derived = self._derived()
        if not derived.admitted or derived.admitted[0] != len(self.trials):
            found = [trial for trial in self.trials if self._ruling(trial).may_win]
            derived.admitted = len(self.trials), sorted(found, key=self.cost) or self.trials[:1]
        return derived.admitted[1]

    def refused_as(self, status: Status) -> list[Trial]:
        return [trial for trial in self.trials if self._ruling(trial).status is status]

    def unexamined_leaders(self) -> list[Trial]:
        """The trials that would lead, if their drift were measured and small."""
        rulings = ((trial, self.ruling(trial)) for trial in self.trials)
        return [t for t, ruling in rulings if ruling.pending and ruling.status is Status.UNGUARDED]

    def unsettled(self) -> list[Trial]:
        """The trials that met a passing fault, and whose configuration has had no other result."""
        struck = [trial for trial in self.trials if trial.outcome.status in PASSING]
        if not struck:
            return []
        settled = {key(t.config) for t in self.trials if t.outcome.status not in PASSING}
        return [trial for trial in struck if key(trial.config) not in settled]

    def with_same_answers(self, *, or_unexamined: bool = False) -> list[Trial]:
        """The timed trials that only a requirement or their context could keep from winning."""
        found = []
        for trial in self.trials:
            ruling = self._ruling(trial)
            examined = or_unexamined or not ruling.pending
            if ruling.status in WITH_SAME_ANSWERS and examined:
                found.append(trial)
        return found

    def front(self, trials: Sequence[Trial]) -> list[Trial]:
        """Those that no other beats in latency, throughput, memory and the objective at once."""
        metrics = LATENCY, THROUGHPUT, MEMORY, self.objective
        costs = {trial.number: [self.cost(trial, m) for m in metrics] for trial in trials}

        def covers(one: Trial, other: Trial) -> bool:
            pairs = zip(costs[one.number], costs[other.number], strict=True)
            return all(own <= theirs * TIE for own, theirs in pairs)

        front: list[Trial] = []
        for trial in sorted(trials, key=lambda t: (self.cost(t), costs[t.number])):
            if not any(covers(kept, trial) for kept in front):
                front.append(trial)
        return front

    def _ruling(self, trial: Trial) -> Ruling:
        rulings = self._derived().rulings
        if trial.number not in rulings:
            least, pace = self.least_context(), self.pace(trial.machine_id)
            rulings[trial.number] = rule_on_trial(trial, self.evidence, least, pace)
        return rulings[trial.number]

    def _derived(self) -> _Derived:
        if self._memo.inputs != (inputs := (self.revision, len(self.repeats))):
            paces = self._paces()
            if self._memo.inputs[0] != self.revision or self._memo.paces != paces:
                self._memo = _Derived(paces=paces)
            self._memo.inputs = inputs
        return self._memo

    def _paces(self) -> dict[str, float]:
        seconds = {
            machine_id: geometric_mean(sample.seconds for sample in samples)
            for machine_id, samples in self.baseline_samples().items()
        }
        first = seconds[self.trials[0].machine_id]
        return {machine_id: own / first for machine_id, own in seconds.items()}
