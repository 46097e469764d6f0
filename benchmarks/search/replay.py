"""A landscape played back under a virtual clock, as a `Measure` and as a drift meter."""

import math
import random
from dataclasses import replace

import optuna

from benchmarks.search.landscape import Landscape
from tuner.commands.steps.search_and_confirm import Tuning
from tuner.core.deadline import Deadline
from tuner.core.decision import Decision
from tuner.core.outcome import Depth, Drift, Memory, Outcome, Sample, Status, Timing
from tuner.core.profile import SHORT_ANSWER_TOKENS
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.measure.trial_runner import DEADLINE_CALLS, SHORTEST_DEADLINE
from tuner.quality.guard import Guard
from tuner.search.priors import InformedPriors, Priors
from tuner.storage.coordinator import Coordinator
from tuner.storage.repository import Repository
from tuner.study.allowance import Allowance
from tuner.study.evidence import Limits
from tuner.study.verdict import decision_of

WARM_UP_TOKENS = 4


class Replay:
    def __init__(self, landscape: Landscape, seed: int) -> None:
        self.landscape, self.profile = landscape, landscape.record.profile
        self.now, self.restarts, self.crashes, self.loads = 0.0, 0, 0, 0
        self._noise_at = random.Random(seed).randrange(len(landscape.noise))
        self._variables: dict[str, str] | None = {}
        self._to_build = dict(landscape.builds)
        self._drift_seconds = {}
        self.deadline = Deadline()

    def __call__(
        self,
        config: Config,
        *,
        whole_answer: bool = False,
        give_up_after: float | None = None,
        known: dict[str, int] | None = None,
        depth: Depth = Depth.WHOLE,
        reload: bool = True,
    ) -> Outcome:
        outcome = self._play(config, whole_answer, give_up_after, depth, reload)
        self.loads += 1
        self.deadline.cap()
        return outcome

    def _play(
        self,
        config: Config,
        whole_answer: bool,
        give_up_after: float | None,
        depth: Depth,
        reload: bool,
    ) -> Outcome:
        space = self.landscape.record.space
        runs_as = config if space.can_run(config) else config | {"kv_cache_type": None}
        runs_as = runs_as if space.can_run(runs_as) else space.baseline
        point = self.landscape.point(runs_as)
        outcome = Outcome(point.status, effective=space.resolved(runs_as), load_seconds=point.load)
        if point.shares:
            effective = outcome.effective | {"num_gpu": point.placed}
            outcome = replace(outcome, effective=effective, memory=Memory(shares=point.shares))
        self.now += self._to_build.pop(config["quantization"], 0) + point.load * reload
        if self._variables != configs.server_variables(config):
            self._variables = configs.server_variables(config)
            self.now, self.restarts = self.now + self.landscape.restart, self.restarts + 1
            outcome = replace(outcome, restart_seconds=self.landscape.restart)
        if runs_as != config:
            return replace(outcome, status=Status.IGNORED, ignored=["kv_cache_type"])
        if point.status not in (Status.MEASURED, Status.TIMED_OUT):
            self.crashes, self._variables = self.crashes + 1, None
            return outcome

        self._noise_at = (self._noise_at + 1) % len(self.landscape.noise)
        on_prompt, on_token = map(math.exp, self.landscape.noise[self._noise_at])
        prompt, token = point.prompt * on_prompt, point.token * on_token
        tokens = self.profile.answer_tokens
        tokens = tokens if whole_answer else min(tokens, SHORT_ANSWER_TOKENS)
        if depth is not Depth.WHOLE:
            short_prompt, short_token = prompt * point.probe[0], token * point.probe[1]
            probe = Timing(short_prompt, short_prompt + short_token * (tokens - 1), 0, tokens)
            outcome = replace(outcome, probe=probe)
            if depth is Depth.PROBE:
                prompt, token = short_prompt, short_token
            else:
                self.now += probe.total_seconds
        seconds = prompt + token * (tokens - 1)
        longest = max(DEADLINE_CALLS * self.profile.call_seconds, SHORTEST_DEADLINE)
        deadline = min(longest, give_up_after or longest)
        if seconds > deadline and (give_up_after or config != space.baseline):
            self.now, self._variables = self.now + deadline, None
            self.crashes += point.status is Status.TIMED_OUT
            status = Status.TOO_SLOW if give_up_after else Status.TIMED_OUT
            return replace(outcome, status=status, gave_up_after=deadline)
        self.now += seconds + WARM_UP_TOKENS * token
        timing = Timing(prompt, seconds, self.profile.prompt_tokens[0], tokens)
        return replace(outcome, sample=Sample([timing], self.profile.answer_tokens))

    def prepare(self, positions: int) -> None:
        self.measure(self.landscape.record.space.baseline, positions)

    def measure(self, config: Config, positions: int) -> Drift:
        drift, seconds = self.landscape.drift(config)
        share = min(positions / len(drift.divergences), 1)
        self.now += share * seconds - self._drift_seconds.get(configs.key(config), 0)
        self._drift_seconds[configs.key(config)] = share * seconds
        return replace(drift, divergences=drift.divergences[:positions], exhausted=share == 1)


class Tuner(Tuning):
    """The product's own search and confirmation, on a replay."""

    def __init__(
        self,
        replay: Replay,
        *,
        informed: bool = True,
        seconds: float | None = None,
        has_budget: bool = True,
        storage: optuna.storages.BaseStorage | None = None,
        progress: Progress | None = None,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        record, progress = replay.landscape.record, progress or Progress()
        baseline, deadline = record.space.baseline, Deadline(seconds, lambda: replay.now)
        replay.deadline = deadline
        storage = storage or optuna.storages.InMemoryStorage()
        if optuna.get_all_study_names(storage):
            repository = Repository(storage, "replay")
        else:
            repository = Repository.create(storage, "replay", record, replay(baseline))
        self.coordinator = Coordinator(repository)
        evidence = repository.study.evidence
        guard = Guard(evidence, repository.save_evidence, [baseline], lambda _: replay, progress)
        priors = InformedPriors(record) if informed else Priors()
        if not has_budget:
            deadline = Allowance(repository.study, 0, lambda: replay.now)
        super().__init__(self.coordinator, replay, guard, priors, deadline, progress)
        self.begin(Limits(min_context=record.profile.context_floor))

    def conclude(self, seed: int = 0) -> Decision:
        self.repository.save_decision(self.decide(seed))
        return decision_of(self.study)
