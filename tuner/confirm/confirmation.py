"""From the trials to a verdict: prove a gain, rule one out, or say that it isn't known."""

import math
from collections import Counter
from dataclasses import replace

from tuner.confirm.proof import Proof
from tuner.confirm.simplify import simplified
from tuner.core.decision import Decision, Reason, Round, Speedup, Verdict
from tuner.core.outcome import TRANSIENT, Trial
from tuner.core.requirement import violations
from tuner.core.values import Config
from tuner.knobs import Place
from tuner.knobs import config as configs
from tuner.search import ranking
from tuner.search.outlook import outlook
from tuner.search.search import Search
from tuner.study.comparison import MIN_ROUNDS, NOTABLE_GAIN, SMALLEST_GAIN, WORTHWHILE_GAIN, judge
from tuner.study.costs import Costs
from tuner.study.eligibility import rule_on_config
from tuner.study.verdict import is_decided


class Confirmation:
    def __init__(self, search: Search) -> None:
        self._search, self._study = search, search.study
        self._baseline = search.study.space.baseline
        self._proof = Proof(search, search.study.evidence.limits)
        self._passed_over: set[int] = set()  # These trials have had their turn in this run.

    def run(self) -> None:
        """It stores a decision, unless the last one still holds."""
        search, study = self._search, self._study
        if is_decided(study) and study.last_decision and study.last_decision.winner:
            # The user's check or their other models may have changed since it won.
            search.guard.clears(study.trial(study.last_decision.winner).config)
        if is_decided(study):
            return
        self._examine_all()
        decision = self._decide()
        search.repository.refresh()
        if not is_decided(study):  # Another worker may have been quicker.
            search.repository.add(decision)

    def _decide(self) -> Decision:
        unproven: Decision | None = None
        while True:
            if challenger := self._challenger():
                decision = self._proof.of(challenger, lambda: self._is_in_turn(challenger))
                if decision and decision.verdict.has_winner:
                    return self._completed(decision)
                self._passed_over.add(challenger.number)
                unproven = decision or unproven
            elif unproven and self._may_yet_win(unproven):
                return unproven
            elif not self._try_to_rule_out():
                return self._without_winner(unproven.rounds if unproven else [])

    def _challenger(self) -> Trial | None:
        """Rounds that a stopped run or another worker has begun go on first."""
        search, study = self._search, self._study
        search.repository.refresh()
        if begun := self._begun():
            return begun
        search.examine_leaders()
        rivals = [t for t in study.admitted() if t.number and t.number not in self._passed_over]
        proven = [t for t in rivals if judge(study.rounds_of(t), study.objective).is_faster]
        to_beat = ranking.ranked(search.surrogates, proven)[0] if proven else None
        if not rivals:
            return to_beat
        best = self._recombined(ranking.ranked(search.surrogates, rivals)[0])
        if self._misses_limits():
            plain = to_beat or simplified(search, best, study.evidence.limits)
            return best if plain.number in self._passed_over or not plain.number else plain
        if not self._deserves_rounds(best.config, to_beat.config if to_beat else self._baseline):
            return to_beat
        plain = simplified(search, best, study.evidence.limits)
        if not ranking.is_ahead(search.surrogates, plain.config, self._baseline):
            plain = best  # The change that was taken back had the gain, if there is one.
        if plain.number not in self._passed_over:
            return plain
        self._passed_over.add(best.number)
        return self._challenger()

    def _deserves_rounds(self, config: Config, other: Config) -> bool:
        """The first that may win gets them whatever the time, if it promises a notable gain."""
        search, study, played = self._search, self._study, self._proof.played
        if not ranking.is_ahead(search.surrogates, config, other):
            return False
        is_notable = search.surrogates().lead(config, other).mean >= math.log(NOTABLE_GAIN)
        if is_notable and all(self._is_refused(each.challenger) for each in study.fresh_rounds):
            return True
        seconds = MIN_ROUNDS * Costs.of(study).round
        return search.budget.allows(seconds, played)

    def _begun(self) -> Trial | None:
        """It is the one with the most rounds, so that all workers agree."""
        study = self._study
        counts = Counter(each.challenger for each in study.fresh_rounds)
        open_ones = {trial.number for trial in study.contenders()} - self._passed_over
        for number in sorted(counts.keys() & open_ones, key=lambda n: (-counts[n], n)):
            if judge(study.rounds_of(study.trial(number)), study.objective).is_promising:
                return study.trial(number)
        return None

    def _is_in_turn(self, challenger: Trial) -> bool:
        return not is_decided(self._study) and self._begun() in (None, challenger)

    def _recombined(self, best: Trial) -> Trial:
        """The best changes may never have met, or only beside a smaller context or more drift."""
        search, study = self._search, self._study
        seen = {item for trial in study.timed_trials() for item in trial.config.items()}
        search.pool.update()
        new = [
            config
            for config in search.pool.open
            if seen >= config.items()
            and not ranking.holds_less(study, config)
            and rule_on_config(config, study.evidence).may_win
        ]
        if not new or study.evidence.limits.requirements:
            return best
        config = new[int(ranking.scores(search.surrogates, new).argmin())]
        if search.surrogates().lead(config, best.config).mean < math.log(NOTABLE_GAIN):
            return best
        tried = search.try_once(config)
        return ranking.ranked(search.surrogates, [best, *[tried] * study.ruling(tried).may_win])[0]

    def _is_refused(self, number: int) -> bool:
        return self._study.ruling(self._study.trial(number)).is_refusal

    def _misses_limits(self) -> bool:
        """Whether the user's own settings do, in the rounds or else in most of their timings."""
        study, requirements = self._study, self._study.evidence.limits.requirements
        if len(played := [each.before for each in study.rounds if each.before]) >= MIN_ROUNDS:
            return bool(violations(requirements, played))
        own = study.baseline_samples()[study.trials[0].machine_id]
        return 2 * sum(bool(violations(requirements, [sample])) for sample in own) > len(own)

    def _try_to_rule_out(self) -> bool:
        """A short trial is the cheapest way to narrow an interval. False if none is due."""
        search, study, budget = self._search, self._study, self._search.budget
        if is_decided(study):
            return False
        if self._misses_limits():
            # One timing that misses a limit may be a stall.
            is_once = len(study.measurements_of(self._baseline)) == 1
            return is_once and bool(search.try_once(self._baseline))
        found = outlook(search.surrogates, search.pool, self._baseline)
        if not found.doubt or (found.has_new_knob and budget.trials):
            return False
        if not budget.allows(Costs.of(study).trial, search.extra_trials // 2):
            return False
        # Every gain is one against the baseline, so that needs the most timings.
        own, other = (len(study.measurements_of(c)) for c in (self._baseline, found.doubt))
        search.progress.stage("Ruling out a gain")
        trial = search.try_once(self._baseline if own <= other else found.doubt)
        return trial.outcome.status not in TRANSIENT

    def _may_yet_win(self, unproven: Decision) -> bool:
        found = judge(unproven.rounds, self._study.objective)
        is_open = found.chance > 0.5 and not found.rules_out(WORTHWHILE_GAIN)
        return is_open and not self._is_refused(unproven.winner)

    def _without_winner(self, rounds: list[Round]) -> Decision:
        search, study = self._search, self._study
        search.guard.examine_baseline()
        if self._misses_limits():
            return Decision(Verdict.UNMET, 0, Speedup(1, 1, 1))
        seen = outlook(search.surrogates, search.pool, self._baseline)
        decision = Decision(
            Verdict.NO_GAIN, 0, Speedup(1, 1, 1), None, rounds, untried=seen.untried
        )
        if len(study.contenders()) > 1:
            decision = replace(decision, gain_at_most=seen.at_most)
        samples = [each.outcome.sample for each in study.measurements[-10:] if each.outcome.sample]
        if not study.space.count_changes(1):
            reason = Reason.NOTHING_TO_TRY
        elif seen.doubt and 2 * sum(sample.noisy for sample in samples) > len(samples):
            reason = Reason.BUSY
        elif seen.doubt:
            reason = Reason.UNTRIED if seen.has_new_knob else Reason.UNCLEAR
        elif all(trial.config == self._baseline for trial in study.trials):
            reason = Reason.UNTRIED  # The priors alone rule nothing out.
        else:
            return replace(decision, gain_left=max(seen.left, SMALLEST_GAIN - 1))
        return replace(decision, verdict=Verdict.UNCONFIRMED, speedup=Speedup(1), reason=reason)

    def _completed(self, decision: Decision) -> Decision:
        search, winner = self._search, self._study.trial(decision.winner).config
        if decision.verdict is not Verdict.FASTER:
            return decision
        seen = outlook(search.surrogates, search.pool, winner)
        return replace(
            decision,
            gain_left=max(seen.left, SMALLEST_GAIN - 1),
            untried=seen.untried,
            modelfile_only=self._modelfile_only(winner),
        )

    def _modelfile_only(self, winner: Config) -> tuple[int, Speedup] | None:
        """This is for users who can't change their server's settings."""
        search, study = self._search, self._study
        alone = winner | configs.at(Place.SERVER, self._baseline)
        seconds = (MIN_ROUNDS + 1) * Costs.of(study).round
        if alone == winner or not study.space.can_run(alone):
            return None
        if not (
            ranking.is_ahead(search.surrogates, alone, self._baseline)
            and search.budget.allows(seconds, self._proof.played + MIN_ROUNDS)
        ):
            return None
        trial = study.timed_trial(alone) or search.try_once(alone)
        proof = Proof(search, study.evidence.limits, "Timing a Modelfile alone")
        proof.played = self._proof.played
        decision = None if self._is_refused(trial.number) else proof.of(trial)
        is_faster = decision and decision.verdict is Verdict.FASTER
        return (trial.number, decision.speedup) if decision and is_faster else None

    def _examine_all(self) -> None:
        """A result shows the trade-offs and the nearest miss, and they must keep the answers."""
        study = self._study
        while not study.only_speed_counts:
            trials = study.with_same_answers(or_unexamined=True)
            shown = [*study.front(trials), min(trials, key=study.constraint_ratio)]
            if not (waiting := [trial for trial in shown if study.ruling(trial).pending]):
                return
            self._search.guard.examine(waiting[0].config)
