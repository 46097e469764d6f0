"""From the best trials, which are partly luck, to a winner whose gain is proven."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from tuner.confirm import statistics
from tuner.confirm.drop_changes import ChangeEvidence
from tuner.confirm.planning import (
    NEEDED_ROUNDS,
    needed_rounds,
    stopping_rule,
    time_for_an_offer,
    time_needed,
)
from tuner.confirm.rounds import RivalFailed, Rounds, gain, mostly_noisy
from tuner.confirm.slow_baseline import Race, bound_for
from tuner.confirm.stopping import StoppingRule
from tuner.core.deadline import Deadline, OutOfTime
from tuner.core.decision import Decision, Speedup, Verdict
from tuner.core.errors import TunerError
from tuner.core.outcome import Measure, Outcome, Sample, Status, Trial, context_of
from tuner.core.progress import Progress
from tuner.core.requirement import violations
from tuner.core.units import show_seconds
from tuner.core.values import Config
from tuner.knobs import Place, knob
from tuner.knobs import config as configs
from tuner.knobs.config import key
from tuner.knobs.table import IMPLIED
from tuner.quality.guard import Guard
from tuner.storage.repository import Repository
from tuner.study.costs import Costs
from tuner.study.eligibility import rule_on_config, rule_on_context
from tuner.study.evidence import Limits

Expect = Callable[[Config, Config], tuple[float, float]]

FINALISTS = 3
SELECTION_ROUNDS = 3
BEHIND = 1.12  # a finalist this far behind the leader plays no further round
ATTEMPTS = 3
MODELFILE_ONLY_ROUNDS = 5
HOPELESS_ERRORS = 3  # a finalist that the search puts so far behind the first is not timed again
_BUSY = (
    "Other programs kept the machine busy, and what is fastest then may not be otherwise. "
    "Run the same command again when it is quiet."
)


@dataclass(frozen=True)
class Terms:
    limits: Limits  # with the price accepted
    priced: Config  # the changes that have the price, and so stay


class Confirmation:
    def __init__(
        self,
        repository: Repository,
        measure: Measure,
        guard: Guard,
        deadline: Deadline,
        progress: Progress,
        seed: int = 0,
        terms: Terms | None = None,
    ) -> None:
        """With `terms` it confirms an offer, and otherwise a winner."""
        self._repository = repository
        self._study = study = repository.study
        self._guard = guard
        self._deadline = deadline
        self._progress = progress
        self._measure, self._terms = measure, terms
        self._limits = terms.limits if terms else study.evidence.limits
        self._rounds = Rounds(self._measure_whole_context, seed)
        self._baseline = study.space.baseline
        self._objective = study.objective
        self._requirements = study.evidence.limits.requirements
        self._rule = StoppingRule(statistics.ENOUGH_ROUNDS) if terms else stopping_rule(study)
        self._kept_seconds = 0 if terms else time_for_an_offer(study)
        self._needed_rounds = needed_rounds(study)

    def decide(self, ranked: Sequence[Config], expect: Expect) -> Decision:
        """`ranked` are the candidates, best first. `expect` is what the search knows of a pair."""
        note = "No configuration that may win beat your settings in the search."
        ahead = ranked.index(self._baseline) if self._baseline in ranked else len(ranked)
        candidates = list(ranked[: max(FINALISTS, ahead)])
        candidates = [config for config in candidates if config != self._baseline]
        for _ in range(ATTEMPTS):
            try:
                if not (finalists := self._finalists(candidates, expect)):
                    break
                chosen = self._select(finalists)
                winner, worth = self._revert(chosen, expect)
                if winner == self._baseline:
                    note = "None of the best trial's changes held up when timed again."
                    break
                if self._guard.clears(winner, self._limits):
                    return replace(self._confirm(winner, candidates, expect), worth=worth)
                candidates.remove(chosen)
            except RivalFailed as failure:
                if failure.config == self._baseline:
                    raise TunerError(
                        f"Your own settings failed during confirmation: {failure}\n"
                        "The trials are kept. Run the same command again."
                    ) from failure
                self._guard.record_failure(failure.config, failure)
            note = "The fastest configurations were refused when examined."
        if self._rounds.were_mostly_noisy:
            return Decision(Verdict.UNCONFIRMED, self._study.trials[0].number, Speedup(1), _BUSY)
        return self._no_gain(note, [])

    def _measure_whole_context(self, config: Config, **limits: Any) -> Outcome:
        """Each load counts, because Ollama lowers a context that it chose if memory runs out."""
        outcome = self._measure(config, **limits)
        least = self._study.least_context(self._limits)
        ruling = rule_on_context(context_of(config, outcome.effective), least)
        if outcome.sample and ruling.is_refusal and config != self._baseline:
            return replace(outcome, status=ruling.status, reason=ruling.reason, sample=None)
        return outcome

    def _finalists(self, candidates: list[Config], expect: Expect) -> list[Config]:
        finalists: list[Config] = []
        candidates = [config for config in candidates if not self._is_refused(config)]
        for config in candidates[: FINALISTS * ATTEMPTS]:  # each may cost a whole answer
            if len(finalists) == FINALISTS or (finalists and not self._has_time_for(2)):
                break
            lag, error = expect(config, finalists[0]) if finalists else (0, 0)
            if lag > HOPELESS_ERRORS * error:
                continue
            if self._guard.examine(config, self._limits) and self._guard.passes_check(config):
                finalists.append(config)
        return finalists

    def _select(self, finalists: list[Config]) -> Config:
        times: dict[str, list[float]] = {key(config): [] for config in finalists}
        for number in range(SELECTION_ROUNDS):
            if len(finalists) < 2 or not self._has_time_for(len(finalists)):
                break
            self._stage("Timing the finalists again", number, SELECTION_ROUNDS, 1)
            for config, sample in zip(finalists, self._rounds.play(finalists), strict=True):
                times[key(config)].append(math.log(self._objective.cost([sample])))
            means = {name: fmean(logs) for name, logs in times.items()}
            finalists = sorted(finalists, key=lambda config: means[key(config)])
            worst = means[key(finalists[0])] + math.log(BEHIND)
            finalists = [config for config in finalists if means[key(config)] < worst]
        return finalists[0]

    def _revert(self, config: Config, expect: Expect) -> tuple[Config, dict[str, Speedup | None]]:
        """Take back each change that adds nothing, and tell what each of the others is worth."""
        space, worth = self._study.space, dict[str, Speedup | None]()
        changed = configs.changes(config, self._baseline).keys() - space.fixed.keys()
        # What may harm goes first, and what another change may need goes last.
        order = sorted(changed, key=lambda n: (n in IMPLIED, not knob(n).changes_answers, n))
        for number, name in enumerate(order):
            without = config | {name: self._baseline[name]}
            if self._terms and name in self._terms.priced:
                worth[name] = Speedup(math.exp(expect(without, config)[0]))
                continue
            if not space.can_run(without) or self._is_refused(without):
                worth[name] = None
                continue
            same = space.identity(without) == space.identity(config)
            case, lessers = ChangeEvidence(name, expect(without, config)), list[Sample]()
            promising = case.from_search[0] > math.log(statistics.WORTH_MORE_ROUNDS)
            if without == self._baseline and promising and not same:
                continue  # the last step times just this pair, and with more rounds
            self._stage(f"Checking what {name} adds", number, len(order), 0.7)
            pair = 1 + math.exp(max(case.from_search[0], 0))  # in trials
            try:
                while not same and not case.is_settled and self._has_time_for(pair):
                    lesser, whole = self._rounds.play([without, config])
                    case.gains.append(gain(lesser, whole, self._objective))
                    lessers.append(lesser)
            except RivalFailed as failure:
                if failure.config == config:
                    raise
                worth[name] = None  # it doesn't run without this change
                continue
            is_wanted = case.is_worth_keeping or (promising and not case.gains)
            if same or not (is_wanted or self._needs_change(without, lessers)):
                config = without
            elif case.gains:
                worth[name] = statistics.speedup_at_one_look(case.gains)
            else:
                worth[name] = Speedup(math.exp(case.from_search[0]))
        return config, worth

    def _needs_change(self, without: Config, samples: list[Sample]) -> bool:
        """Whether a requirement would be missed without it, or might be."""
        known = [t for t in self._study.trials if t.config == without and t.outcome.sample]
        if not self._requirements or any(
            self._study.constraint_ratio(trial) > 1 for trial in known
        ):
            return bool(self._requirements)
        return not samples or bool(violations(self._requirements, samples))

    def _is_refused(self, config: Config) -> bool:
        return rule_on_config(config, self._study.evidence, self._limits).is_refusal

    def _confirm(self, winner: Config, candidates: list[Config], expect: Expect) -> Decision:
        if bound := bound_for(Costs.of(self._study), self._deadline.left):
            return self._confirm_a_least_gain(winner, bound)
        alone = None if self._terms else self._modelfile_only(winner, candidates, expect)
        rounds: list[tuple[Sample, Sample]] = []
        gains: list[float] = []
        alone_samples: list[Sample] = []
        seconds = Costs.of(self._study).round
        with suppress(OutOfTime):
            while not self._rule.is_met(gains) and self._begin_round(len(gains), seconds):
                third = [alone] if alone and len(gains) < MODELFILE_ONLY_ROUNDS else []
                try:
                    samples = self._rounds.play([self._baseline, winner, *third], whole_answer=True)
                except RivalFailed as failure:
                    if failure.config != alone:
                        raise
                    alone = None
                    continue
                rounds.append((samples[0], samples[1]))
                gains.append(gain(samples[0], samples[1], self._objective))
                alone_samples += samples[2:]
                if len(gains) in statistics.LOOKS:
                    self._require_limits_kept(winner, rounds)
        if not gains:
            raise OutOfTime
        if len(gains) >= min(statistics.LOOKS):
            self._require_limits_kept(winner, rounds)
        decision = self._verdict(winner, rounds, gains)
        if decision.verdict is Verdict.FASTER and alone:
            pairs = zip((own for own, _ in rounds), alone_samples, strict=False)
            speedup = statistics.speedup_at_one_look([gain(*p, self._objective) for p in pairs])
            if statistics.is_faster(speedup) and not violations(self._requirements, alone_samples):
                return replace(decision, modelfile_only=(self._trial(alone).number, speedup))
        return decision

    def _confirm_a_least_gain(self, winner: Config, bound: float) -> Decision:
        costs, race = Costs.of(self._study), Race(bound)
        seconds = costs.round - costs.confirming_calls * (costs.baseline_call - bound)
        race.run(self._rounds, (self._baseline, winner), lambda n: self._begin_round(n, seconds))
        note = (
            f"To spare you the wait, your settings were stopped after {show_seconds(bound)} in "
            "each round, so the gain is larger than this. Their time below is from an earlier call."
        )
        if not race.is_won:
            note += " Run the same command again to confirm the gain."
        verdict = Verdict.FASTER if race.is_won else Verdict.UNCONFIRMED
        return Decision(verdict, self._trial(winner).number, race.speedup, note, raced=race.samples)

    def _require_limits_kept(self, winner: Config, rounds: list[tuple[Sample, Sample]]) -> None:
        if not (missed := self._missed(rounds, 1)):
            return
        if mostly_noisy(rounds):
            raise RivalFailed(winner, Status.INTERRUPTED, f"{missed}, on a busy machine")
        raise RivalFailed(winner, Status.OVER_LIMIT, missed)

    def _missed(self, rounds: list[tuple[Sample, Sample]], side: int) -> str:
        """The requirements that the baseline (0) or the challenger (1) misses, over all rounds."""
        return violations(self._requirements, [pair[side] for pair in rounds])

    def _modelfile_only(
        self, winner: Config, candidates: list[Config], expect: Expect
    ) -> Config | None:
        """For users who can't change their server's settings."""
        own_server = configs.at(Place.SERVER, self._baseline)
        if configs.at(Place.SERVER, winner) == own_server or not self._has_time_for(20):
            return None
        rivals = [winner | own_server, *[c for c in candidates if c | own_server == c][:1]]
        distinct = {key(config): config for config in rivals if config != self._baseline}
        with suppress(RivalFailed):
            if finalists := self._finalists(list(distinct.values()), expect):
                best = self._select(finalists)
                return best if self._guard.clears(best) else None
        return None

    def _verdict(
        self, winner: Config, rounds: list[tuple[Sample, Sample]], gains: list[float]
    ) -> Decision:
        speedup = self._rule.speedup(gains)
        is_pointless = speedup.ratio <= statistics.SMALLEST_GAIN or self._missed(rounds, 0)
        decided = self._rule.is_met(gains) or (is_pointless and len(gains) >= NEEDED_ROUNDS)
        verdict, note = Verdict.FASTER, ""
        if mostly_noisy(rounds):
            verdict = Verdict.UNCONFIRMED
            note = _BUSY
        elif not statistics.is_faster(speedup) and decided:
            if missed := self._missed(rounds, 0):
                note = f"With your own settings, {missed}."
                number = self._trial(winner).number
                return Decision(Verdict.WITHIN_LIMITS, number, speedup, note, rounds)
            changes = configs.describe(configs.changes(winner, self._baseline))
            return self._no_gain(
                f"The best challenger ({changes}) was {speedup.ratio:.2f}×, "
                f"between {speedup.low:.2f} and {speedup.high:.2f}.",
                rounds,
            )
        elif not statistics.is_faster(speedup):
            verdict = Verdict.UNCONFIRMED
            note = (
                "Time ran out before the gain was clear. Run the same command again, or give it "
                "more time with --timeout."
            )
        if speedup.ratio <= statistics.SMALLEST_GAIN and not self._missed(rounds, 0):
            return replace(self._no_gain(note, rounds), verdict=verdict, speedup=Speedup(1))
        return Decision(verdict, self._trial(winner).number, speedup, note, rounds)

    def _no_gain(self, note: str, rounds: list[tuple[Sample, Sample]]) -> Decision:
        with suppress(OutOfTime):
            self._guard.examine_baseline()
        own = self._study.trials[0]
        if self._missed(rounds, 0) if rounds else self._study.constraint_ratio(own) > 1:
            return Decision(Verdict.UNMET, own.number, Speedup(1, 1, 1), "", rounds)
        return Decision(Verdict.NO_GAIN, own.number, Speedup(1, 1, 1), note, rounds)

    def _trial(self, config: Config) -> Trial:
        """The trial with this configuration, added now if the search never ran it."""
        for trial in self._study.trials:
            if trial.config == config and trial.outcome.sample:
                return trial
        return self._repository.add_trial(config, self._rounds.outcomes[key(config)])

    def _has_time_for(self, samples: float) -> bool:
        needed = time_needed(self._study)[0] + samples * Costs.of(self._study).trial
        return self._deadline.left > needed

    def _begin_round(self, done: int, seconds: float) -> bool:
        """False once the time is up, but for what comparing the answers takes."""
        if done >= self._needed_rounds and self._deadline.left < 2 * seconds + self._kept_seconds:
            return False
        look = statistics.next_look(done)
        text = "Timing an offer" if self._terms else "Confirming"
        text += " against your settings" + (", as the gain isn't clear yet" * (look > 5))
        self._progress.stage(text, done, look, (look - done) * seconds)
        return True

    def _stage(self, text: str, done: int, total: int, share_left: float) -> None:
        left = min(time_needed(self._study)[1] * share_left, max(self._deadline.left, 0))
        self._progress.stage(text, done, total, left)
