"""One tuner's part in a study: it searches, and of all that do, one confirms and hands over."""

import time
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tuner.commands.steps.compare_answers import compare_answers
from tuner.commands.steps.make_offers import make_offers
from tuner.commands.steps.open_study import StudyOpener, earlier_winner
from tuner.commands.steps.search_and_confirm import Tuning
from tuner.commands.steps.set_up_guard import guard_for
from tuner.commands.steps.try_other_models import OtherModels
from tuner.confirm.planning import time_needed
from tuner.core.deadline import Deadline
from tuner.core.outcome import Outcome
from tuner.core.requirement import requests_needed
from tuner.core.units import show_seconds
from tuner.core.values import Config, Value
from tuner.export.folder import write_folder
from tuner.export.handover import Handover
from tuner.export.model_source import model_source_of
from tuner.knobs.config import variant
from tuner.measure.trial_runner import TrialRunner
from tuner.measure.whole_answers import longest_call
from tuner.ollama.capabilities import why_no_drift
from tuner.quality.answers import Answers
from tuner.quality.guard import no_drift_warning
from tuner.report.dashboard_note import write_note
from tuner.search.cache_hints import cache_hints
from tuner.search.priors import InformedPriors
from tuner.storage.coordinator import Coordinator
from tuner.study.allowance import Allowance
from tuner.study.costs import Costs
from tuner.study.result import Result, result_of
from tuner.study.verdict import MIN_FAIR_TRIALS, decision_of, needs_confirmation

LONG_STUDY_SECONDS = 30 * 60
SHORT_PLAN_TRIALS = 12
TRIALS_IN_A_TIMEOUT = 50
POLL_SECONDS = 1.0


class Worker:
    def __init__(self, coordinator: Coordinator, opener: StudyOpener) -> None:
        self._coordinator = coordinator
        self._repository = coordinator.repository
        self._study = study = coordinator.study
        self._opener = opener
        self._options = opener.options
        self._progress = opener.progress
        self._server = opener.setup.server
        self._deadline = self._server.deadline
        self._conclusions = coordinator.conclusions
        self._concluded = False
        fewest = requests_needed(self._options.limits.requirements)
        gpus = opener.setup.machine.gpus
        here = [trial.outcome for trial in study.trials if trial.machine_id == study.machine_id]
        earlier = [sample for o in here for sample in (*o.retaken, o.sample) if sample]
        self._trial_runners: dict[Value, TrialRunner] = {
            think: TrialRunner(
                self._server,
                study.record.profile_for(think),
                study.space.baseline,
                gpus,
                fewest,
                earlier,
            )
            for think in (None, False)
        }
        in_full = bool(self._options.check or self._options.keep_text)
        self._answers = Answers(self._server, study.record.profile, in_full=in_full)
        self._others = OtherModels(opener.setup, study.record.own, self._progress)
        self._time: Deadline = self._deadline
        if not self._options.has_budget:
            self._time = Allowance(study, opener.started)

    def search(self) -> None:
        options = self._options
        if self._tuning.has_accepted_offer:
            return
        hints = [*cache_hints(self._study), *earlier_winner(self._study, self._opener.storage)]
        self._tuning.search.run(self._trials, options.sampler, options.seed, hints)

    def search_and_confirm(self) -> None:
        self.search()
        while self._await_lead():
            if not needs_confirmation(self._study):
                self._examine_winner_again()
            if needs_confirmation(self._study):
                decision = self._tuning.decide(self._options.seed)
                if not self._coordinator.lead(self._conclusions):
                    continue  # it was silent for so long that another has taken over
                self._repository.save_decision(decision)
            self._concluded = True
            guard, winner = self._tuning.search.guard, self._winner()
            compare_answers(self._repository, self._answers, guard, self._options, self._progress)
            if self._winner() != winner:
                continue
            self._note_other_models()
            whole = partial(longest_call, self._server, self._study.record.profile)
            make_offers(self._tuning, whole, self._options.seed)
            return

    def hand_over(self) -> Result:
        """Write the winner's files, unless that is another worker's to do."""
        study = self._study
        coordinator = self._coordinator
        out = self._opener.out
        self._server.release()
        coordinator.catch_up()
        last_one = (
            not coordinator.heartbeats.others() and coordinator.conclusions == self._conclusions
        )
        if not self._concluded and not last_one:
            self._progress.note("The winner's files are left to another worker.")
            return result_of(study)
        winner = Handover.safe(study).trial.config
        model = self._server.variants.model_for(winner)  # builds it if cleaned
        self._repository.save_model_source(variant(winner), model_source_of(model))
        handover = self._for_these_gpus(Handover.safe(study))
        write_folder(handover, out, self._progress)
        self._repository.save_out(str(out))
        result = result_of(study)
        write_note(self._repository, result, handover.parameters, handover.new_variables)
        if self._concluded:
            coordinator.conclude(self._conclusions + 1)
        return result

    def _examine_winner_again(self) -> None:
        """The user's check, their other models or the guard may have changed since it won."""
        if winner := self._winner():
            self._tuning.search.guard.clears(winner)

    def _winner(self) -> Config | None:
        decision = decision_of(self._study)
        return self._study.trial(decision.winner).config if decision.verdict.has_winner else None

    def _note_other_models(self) -> None:
        if (decision := self._study.last_decision) and (winner := self._winner()):
            others = self._others.under(winner)
            self._repository.save_decision(replace(decision, other_models=others))

    def _for_these_gpus(self, handover: Handover) -> Handover:
        """The cards on which the study began may be someone else's by now."""
        setup = self._opener.setup
        if not setup.variables_for or self._study.record.gpu_ids == setup.gpu_ids:
            return handover
        return replace(handover, variables_here=setup.variables_for(handover.trial.config))

    def _await_lead(self) -> bool:
        """True once the search is over and this one is to confirm; False if another has."""
        study = self._study
        coordinator = self._coordinator
        abandoned = len(study.abandoned)
        while True:
            coordinator.catch_up()
            self._tuning.search.tell_of_new_trials()
            if len(study.abandoned) > abandoned:
                abandoned = len(study.abandoned)
                self.search()
                continue
            if coordinator.conclusions != self._conclusions:
                if study.last_decision and study.last_decision.searched == study.searched:
                    return False
                self._conclusions = coordinator.conclusions  # of a worker with a smaller budget
            if not study.running and coordinator.lead(self._conclusions):
                return True
            self._server.release()
            what = "the last trials of the others" if study.running else "another worker to confirm"
            self._progress.stage(f"Waiting for {what}")
            time.sleep(self._deadline.cap(POLL_SECONDS))

    def _measure(self, config: Config, **limits: Any) -> Outcome:
        """Notes how each variant is made as it is timed, so that any trial can be exported."""
        outcome = self._trial_runners[config.get("think")](config, **limits)
        if outcome.sample and self._server.loaded:
            self._repository.save_model_source(
                variant(config), model_source_of(self._server.loaded.model)
            )
        return outcome

    @cached_property
    def _tuning(self) -> Tuning:
        study = self._study
        progress = self._progress
        guard = guard_for(
            self._repository,
            self._opener.setup,
            self._options,
            self._answers,
            self._others.why_harmful,
            progress,
        )
        priors = InformedPriors(study.record)
        tuning = Tuning(self._coordinator, self._measure, guard, priors, self._time, progress)
        limits = self._options.limits
        if study.record.identity.min_context:  # The study then holds it for all of its runs.
            limits = replace(limits, min_context=0)
        embeds = study.record.profile.embeds  # every release gives vectors
        drift_unavailable = "" if embeds else why_no_drift(self._server.version)
        if drift_unavailable and limits.max_drift is not None:
            progress.warn(no_drift_warning(drift_unavailable))
        tuning.begin(limits, drift_unavailable)
        # Now, so that a command that can't run is found before the search.
        if not guard.passes_check(study.space.mended(study.space.baseline)):
            progress.warn("Your current settings fail your check. So may all others.")
        return tuning

    @cached_property
    def _trials(self) -> int | None:
        """Tell what the study will cost, and give the number of trials that the user agrees to."""
        study, progress = self._study, self._progress
        if not self._options.has_budget:
            if needs_confirmation(study):
                progress.note(self._expected_wait())
            return None
        trials = self._options.trials or TRIALS_IN_A_TIMEOUT
        workers = max(self._options.workers, 1 + len(self._coordinator.heartbeats.others()))

        def seconds(trials: int) -> float:
            searching = Costs.of(study).search(trials - study.searched)
            return searching / workers + time_needed(study)[1]

        if trials <= study.searched or not needs_confirmation(study):
            return trials
        limit, shorter = self._options.timeout, max(SHORT_PLAN_TRIALS, study.searched)
        most = min(trials, study.space.size + 1)  # the baseline may lie outside the space
        expected = min(seconds(most), limit or seconds(most))
        progress.note(f"Up to {most} trials and confirmation: about {show_seconds(expected)}.")
        if not limit and workers == 1 and expected > LONG_STUDY_SECONDS and shorter < most:
            short = show_seconds(seconds(shorter))
            plan = f"{shorter} trials usually find most of the gain, in {short}"
            if progress.ask(f"{plan}. Run that shorter plan?"):
                return shorter
            progress.note(f"{plan}. Ctrl-C gives the best so far, and the same command resumes.")
        return trials

    def _expected_wait(self) -> str:
        study = self._study
        least = Costs.of(study).search(MIN_FAIR_TRIALS - study.searched) + time_needed(study)[0]
        seconds = show_seconds(max(self._time.left, least))
        return (
            f"This takes up to about {seconds}, and less if a large gain turns up. "
            "--timeout sets another time, and Ctrl-C gives the best so far."
        )
