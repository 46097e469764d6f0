"""A landscape played back under a virtual clock, as a `Measure` and as a drift meter."""

import math
import random
from contextlib import suppress
from dataclasses import replace

import optuna

from benchmarks.search.landscape import Landscape
from tuner.confirm.confirmation import Confirmation
from tuner.core.deadline import Deadline, OutOfTime
from tuner.core.decision import Decision
from tuner.core.outcome import Depth, Drift, Memory, Outcome, Sample, Status, Timing
from tuner.core.profile import SHORT_ANSWER_TOKENS
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.measure.retries import measured
from tuner.measure.trial_runner import DEADLINE_CALLS, SHORTEST_DEADLINE
from tuner.quality.guard import Guard
from tuner.search import ranking
from tuner.search.priors import InformedPriors, Priors
from tuner.search.search import Search
from tuner.search.surrogate import Surrogates
from tuner.storage.repository import Repository
from tuner.study.budget import Budget
from tuner.study.evidence import Limits
from tuner.study.verdict import decision_of

WARM_UP_TOKENS = 4
STALLS = (1.6, 1.6, 1.6, 2.5, 2.5, 15)  # Live runs have shown each of these factors.
LUCK_OF_AN_ANSWER = 0.25  # This is its spread in a drafter's pace, on the log scale.


class Replay:
    def __init__(self, landscape: Landscape, seed: int) -> None:
        self.landscape, self.profile, self.seed = landscape, landscape.record.profile, seed
        self.now, self.restarts, self.crashes, self.loads = 0.0, 0, 0, 0
        self._random = random.Random(seed)
        self._noise_at = self._random.randrange(len(landscape.noise))
        self._variables: dict[str, str] | None = {}
        self._to_build = dict(landscape.builds)
        self._drift_seconds = {}
        self.deadline = Deadline()

    def __call__(self, config: Config, **options) -> Outcome:
        return measured(lambda _: self.attempt(config, **options))

    def attempt(
        self,
        config: Config,
        *,
        whole_answer: bool = False,
        give_up_after: float | None = None,
        known: dict[str, int] | None = None,
        depth: Depth = Depth.WHOLE,
        seed: int = 0,
        reload: bool = True,
    ) -> Outcome:
        outcome = self._play(config, whole_answer, give_up_after, depth, seed, reload)
        self.loads += 1
        self.deadline.cap()
        return outcome

    def _play(
        self,
        config: Config,
        whole_answer: bool,
        give_up_after: float | None,
        depth: Depth,
        seed: int,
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
            return replace(
                outcome, status=Status.IGNORED, ignored=list(config.keys() & {"kv_cache_type"})
            )
        if point.status not in (Status.MEASURED, Status.TIMED_OUT):
            self.crashes, self._variables = self.crashes + 1, None
            return outcome

        self._noise_at = (self._noise_at + 1) % len(self.landscape.noise)
        on_prompt, on_token = map(math.exp, self.landscape.noise[self._noise_at])
        stall = (
            self._random.choice(STALLS) if self._random.random() < self.landscape.stall_share else 1
        )
        prompt, token = point.prompt * on_prompt * stall, point.token * on_token * stall
        if drafts := bool(configs.drafting(config)):
            token *= math.exp(random.Random(f"{self.seed} {seed}").gauss(0, LUCK_OF_AN_ANSWER))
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
        longest *= 10 if config == space.baseline else 1
        deadline = min(longest, give_up_after or longest)
        if seconds > deadline and (give_up_after or config != space.baseline):
            self.now, self._variables = self.now + deadline, None
            self.crashes += point.status is Status.TIMED_OUT
            status = Status.TOO_SLOW if give_up_after else Status.TIMED_OUT
            return replace(outcome, status=status, gave_up_after=deadline)
        self.now += seconds + WARM_UP_TOKENS * token
        timing = Timing(prompt, seconds, self.profile.prompt_tokens[0], tokens)
        return replace(
            outcome,
            sample=Sample(
                [timing],
                self.profile.answer_tokens,
                drafted_tokens=tokens * drafts,
                accepted_tokens=tokens // 2 * drafts,
            ),
        )

    def prepare(self, positions: int) -> None:
        self.measure(self.landscape.record.space.baseline, positions)

    def measure(self, config: Config, positions: int) -> Drift:
        drift, seconds = self.landscape.drift(config)
        share = min(positions / len(drift.divergences), 1)
        self.now += share * seconds - self._drift_seconds.get(configs.key(config), 0)
        self._drift_seconds[configs.key(config)] = share * seconds
        return replace(drift, divergences=drift.divergences[:positions], exhausted=share == 1)


class Tuner:
    """The product's own search and confirmation, on a replay."""

    def __init__(
        self,
        replay: Replay,
        *,
        informed: bool = True,
        seconds: float | None = None,
        storage: optuna.storages.BaseStorage | None = None,
        progress: Progress | None = None,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        record, progress = replay.landscape.record, progress or Progress()
        self.replay, baseline, started = replay, record.space.baseline, replay.now
        replay.deadline = Deadline(seconds, lambda: replay.now)
        storage = storage or optuna.storages.InMemoryStorage()
        if optuna.get_all_study_names(storage):
            self.repository = Repository(storage, "replay")
        else:
            # A live run makes one plain call first, to learn how much work it is.
            replay.now += replay.landscape.seconds(record.space.cured(baseline))
            self.repository = Repository.create(storage, "replay", record, replay(baseline))
        self.study = study = self.repository.study
        study.space = record.space  # A table has its own rule for which combinations exist.
        priors = replay.landscape.priors or InformedPriors(record)
        self.search = Search(
            self.repository,
            replay,
            Guard(study.evidence, self.repository.add, [baseline], lambda _: replay, progress),
            Surrogates(study, priors if informed else Priors()),
            Budget(study, None, replay.deadline, lambda: replay.now, started),
            progress,
            replay.seed,
        )
        self.repository.join(Limits(min_context=record.profile.context_floor))

    def run_search(self, trials: int | None = None, sampler: str = "guided", hints=()) -> None:
        self.search.budget.trials = trials
        self.search.run(sampler, hints)

    def conclude(self) -> Decision:
        Confirmation(self.search).run()
        return decision_of(self.study)

    def run(self, trials: int | None = None) -> Decision:
        """The whole job, with the time that each side takes to give its answer for comparison."""
        with suppress(OutOfTime):
            self.run_search(trials)
            if (decision := self.conclude()).verdict.has_winner:
                for number in (0, decision.winner):
                    self.replay(
                        self.study.space.cured(self.study.trial(number).config), whole_answer=True
                    )
        return decision_of(self.study)

    @property
    def leader(self) -> Config:
        return ranking.leader(self.search.surrogates).config
