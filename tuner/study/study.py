"""What follows from a study's observations. Nothing here reads or writes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from statistics import median_low

from tuner.core.decision import Decision, Round, Verdict
from tuner.core.metrics import LATENCY, MEMORY, OBJECTIVES, THROUGHPUT, Metric
from tuner.core.outcome import TRANSIENT, Outcome, Sample, Status, Trial, least_sample
from tuner.core.values import Config
from tuner.knobs.config import key
from tuner.study.eligibility import Ruling, rule_on_trial
from tuner.study.evidence import REPEATED_TESTS, Evidence, Limits, Run
from tuner.study.observations import Exported, Observation, SearchEnded, Variant
from tuner.study.offers import accepted_offer
from tuner.study.records import ModelSource, Record, Repeat, Texts

TIE = 1.03  # Figures this close don't earn a second point on the front.
WITH_SAME_ANSWERS = (Status.MEASURED, Status.OVER_LIMIT, Status.SMALLER_CONTEXT)
_NAMING_CONTEXTS = ("num_ctx", "env.OLLAMA_CONTEXT_LENGTH")


@dataclass(frozen=True)
class Measurement:
    """One load, of a trial or in a round. Its outcome is a value, a lower bound or a failure."""

    config: Config
    outcome: Outcome
    machine_id: str
    seed: int = 0


@dataclass
class _Derived:
    """These are worked out on demand, and dropped when the evidence or a pace changes."""

    paces: dict[str, float] = field(default_factory=dict)
    rulings: dict[int, Ruling] = field(default_factory=dict)
    typical_costs: dict[int, float] = field(default_factory=dict)
    admitted: list[Trial] | None = None


class Study:
    def __init__(self, name: str, record: Record) -> None:
        self.name = name
        self.record = record
        self.space = record.space
        self.objective = OBJECTIVES[record.objective]
        self.revision = 0  # It counts the observations.
        self.trials: list[Trial] = []  # They are sorted by number, so the baseline is the first.
        self.measurements: list[Measurement] = []
        self.rounds: list[Round] = []
        self.fresh_rounds: list[Round] = []  # These came after the last change of the question.
        self.evidence = Evidence(record.space.baseline)
        self.runs = 0
        self.attempt = 1
        self.searched = 0
        self.search_ended_within = 0
        self.last_decision: Decision | None = None
        self.is_decided = False  # Nothing has come since that decision that could change it.
        self.model_sources: dict[str, ModelSource] = {}  # by variant
        self.texts: Texts | None = None
        self.out = ""  # the folder that holds the winner's files
        self.updated = datetime.now(UTC)
        self._by_number: dict[int, Trial] = {}
        self._first_timed: dict[str, Trial] = {}
        self._by_config: dict[str, list[Measurement]] = defaultdict(list)
        self._costs: dict[tuple[int, str], float] = {}
        self._derived = _Derived()

    def add(self, observation: Observation) -> None:
        self.revision += 1
        match observation:
            case Trial():
                self._add_trial(observation)
            case Repeat(number, sample, machine_id):
                self._add_sample(self.trial(number).config, sample, machine_id)
            case Round():
                self._add_round(observation)
            case SearchEnded(trials):
                self.search_ended_within = max(trials, self.search_ended_within)
            case Decision():
                self.last_decision = observation
                self.is_decided = observation.verdict is not Verdict.UNCONFIRMED
            case Variant(name, source):
                self.model_sources[name] = source
            case Texts():
                self.texts = observation
            case Exported(folder):
                self.out = folder
            case _:
                if isinstance(observation, Run):
                    self._begin_run(observation)
                self.evidence.add(observation)
                self._derived = _Derived(self._derived.paces)

    @property
    def only_speed_counts(self) -> bool:
        """Then a slow call can't be a winner's."""
        alone = self.record.profile.clients == 1 and not self.record.profile.is_batch
        return (
            alone
            and not self.evidence.limits.requirements
            and self.objective in (LATENCY, THROUGHPUT)
        )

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
        return self._by_number[number]

    def timed_trial(self, config: Config) -> Trial | None:
        """The first trial that timed a configuration stands for it."""
        return self._first_timed.get(key(config))

    def timed_trials(self) -> list[Trial]:
        return list(self._first_timed.values())

    def measurements_of(self, config: Config) -> list[Measurement]:
        return self._by_config.get(key(config), [])

    def rounds_of(self, trial: Trial) -> list[Round]:
        return [each for each in self.rounds if each.challenger == trial.number]

    def baseline_samples(self) -> dict[str, list[Sample]]:
        """They are keyed by the machine that took them."""
        samples = defaultdict(list)
        for each in self.measurements_of(self.space.baseline):
            if each.outcome.sample:
                samples[each.machine_id].append(each.outcome.sample)
        return dict(samples)

    def pace(self, machine_id: str) -> float:
        """How many times as long the baseline takes there as where the study began."""
        return self._derived.paces.get(machine_id, 1.0)

    def cost(self, trial: Trial, metric: Metric | None = None) -> float:
        """Of a timed trial, at the first machine's pace. By default, in the objective."""
        metric = metric or self.objective
        if (name := (trial.number, metric.name)) not in self._costs:
            assert trial.outcome.sample
            self._costs[name] = metric.cost([trial.outcome.sample])
        return self._costs[name] / (self.pace(trial.machine_id) if metric.timed else 1)

    def typical_cost(self, trial: Trial) -> float:
        """The median over all timings of its configuration, which a stall doesn't move."""
        known, metric = self._derived.typical_costs, self.objective
        if trial.number not in known:
            known[trial.number] = median_low(
                metric.cost([sample]) / (self.pace(each.machine_id) if metric.timed else 1)
                for each in self.measurements_of(trial.config)
                if (sample := each.outcome.sample)
            )
        return known[trial.number]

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
        """The configurations that may win as things stand, best first; if none, the baseline."""
        derived = self._derived
        if not derived.admitted:
            found = [trial for trial in self.timed_trials() if self._ruling(trial).may_win]
            derived.admitted = sorted(found, key=self.typical_cost) or self.trials[:1]
        return derived.admitted

    def contenders(self) -> list[Trial]:
        """The configurations that may win, or could once their drift is measured."""
        return self.with_status(Status.MEASURED)

    def with_status(self, status: Status) -> list[Trial]:
        return [trial for trial in self.timed_trials() if self._ruling(trial).status is status]

    def unsettled(self) -> list[Trial]:
        """The trials that met a transient fault, and whose configuration has no other result."""
        struck = {key(t.config): t for t in self.trials if t.outcome.status in TRANSIENT}
        return [
            trial
            for trial in struck.values()
            if all(m.outcome.status in TRANSIENT for m in self.measurements_of(trial.config))
        ]

    def with_same_answers(self, *, or_unexamined: bool = False) -> list[Trial]:
        """The timed trials that only a requirement or their context could keep from winning."""
        found = []
        for trial in self.timed_trials():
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

    def _add_trial(self, trial: Trial) -> None:
        if not self.trials and (bound := trial.outcome.gave_up_after):
            profile = self.record.profile
            sample = least_sample(bound, max(profile.prompt_tokens), profile.answer_tokens)
            outcome = replace(trial.outcome, status=Status.MEASURED, reason="", sample=sample)
            trial = replace(trial, outcome=outcome)
        self.trials = sorted([*self.trials, trial], key=lambda each: each.number)
        self._by_number[trial.number] = trial
        if trial.outcome.sample:
            self._first_timed.setdefault(key(trial.config), trial)
        self._add_measurement(
            Measurement(trial.config, trial.outcome, trial.machine_id, trial.seed)
        )
        if trial.searched:
            self.searched += 1
            self._reopen()

    def _add_round(self, played: Round) -> None:
        self.rounds.append(played)
        self.fresh_rounds.append(played)
        challenger = self.trial(played.challenger).config
        for config, sample in ((self.space.baseline, played.before), (challenger, played.after)):
            if sample:
                self._add_sample(config, sample, played.machine_id, played.seed)

    def _add_sample(self, config: Config, sample: Sample, machine_id: str, seed: int = 0) -> None:
        outcome = Outcome(Status.MEASURED, sample=sample)
        self._add_measurement(Measurement(config, outcome, machine_id, seed))

    def _add_measurement(self, measurement: Measurement) -> None:
        self.measurements.append(measurement)
        self._by_config[key(measurement.config)].append(measurement)
        derived = self._derived
        derived.admitted = None
        if timed := self.timed_trial(measurement.config):
            derived.typical_costs.pop(timed.number, None)
        if measurement.config == self.space.baseline and (paces := self._paces()) != derived.paces:
            self._derived = _Derived(paces)

    def _begin_run(self, run: Run) -> None:
        evidence = self.evidence
        self.runs += 1
        if self.last_decision and not self.last_decision.verdict.has_winner:
            self.attempt += 1
        # A busy machine's rounds would otherwise outvote those of every later run.
        self.rounds = [r for r in self.rounds if not any(sample.noisy for sample in r.samples)]
        if run.limits != evidence.limits:
            self.last_decision = accepted_offer(self.last_decision, evidence, run.limits)
            self.is_decided, self.fresh_rounds = bool(self.last_decision), []
        elif self.unsettled():
            self.search_ended_within = 0
            self._reopen()
        elif self.last_decision and not self.is_decided and not self.last_decision.winner:
            self.search_ended_within = 0  # Nothing is known yet, so the search goes on too.
        elif evidence.setbacks() or any(
            any(evidence.objections[test].values()) for test in REPEATED_TESTS
        ):
            self._reopen()

    def _reopen(self) -> None:
        """A proven gain stays proven, but no other verdict speaks for what comes later."""
        self.is_decided, self.fresh_rounds = False, []
        if self.last_decision and not self.last_decision.verdict.has_winner:
            self.last_decision = None

    def _ruling(self, trial: Trial) -> Ruling:
        rulings = self._derived.rulings
        if trial.number not in rulings:
            least, pace = self.least_context(), self.pace(trial.machine_id)
            rulings[trial.number] = rule_on_trial(trial, self.evidence, least, pace)
        return rulings[trial.number]

    def _paces(self) -> dict[str, float]:
        seconds = {
            machine_id: median_low(sample.seconds for sample in samples)
            for machine_id, samples in self.baseline_samples().items()
        }
        first = seconds[self.trials[0].machine_id]
        return {machine_id: own / first for machine_id, own in seconds.items()}
