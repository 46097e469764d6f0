"""One tuner's part in a study: it searches, and of all that do, one confirms and hands over."""

import time
from contextlib import suppress
from functools import cached_property
from typing import Any

from tuner.confirm.confirmation import Confirmation, time_needed, time_to_keep
from tuner.core.config import Config, variant
from tuner.core.outcome import Outcome, TrialFailed
from tuner.core.requirement import requests_needed
from tuner.core.units import show_seconds
from tuner.export.folder import MODELFILE, write_folder
from tuner.export.handover import Handover
from tuner.export.recipe import recipe_of
from tuner.jobs.guarding import guard_for
from tuner.jobs.opening import Opening, earlier_winner
from tuner.measure.answers import answers
from tuner.measure.bench import Bench
from tuner.report.dashboard import write_note
from tuner.search.priors import InformedPriors
from tuner.search.search import Search
from tuner.study.costs import Costs
from tuner.study.records import Texts
from tuner.study.result import Result, decision_of, result_of
from tuner.study.study import Study

LONG_STUDY_SECONDS = 30 * 60
SHORT_PLAN_TRIALS = 12
POLL_SECONDS = 1.0


class Worker:
    def __init__(self, study: Study, opening: Opening) -> None:
        self._study, self._opening, self._options = study, opening, opening.options
        self._rig, self._progress = opening.setup.rig, opening.progress
        self._deadline = self._rig.server.deadline
        self._refused = [t.config for t in study.trials if study.evidence.refusal(t.config)]
        self._conclusions, self._concluded = study.conclusions, False
        fewest = requests_needed(self._options.limits().requirements)
        gpus = opening.setup.machine.gpus
        self._bench = Bench(self._rig, study.record.job, study.space.baseline, gpus, fewest)

    def search(self) -> None:
        options, search = self._options, self._search
        hints = earlier_winner(self._study, self._opening.storage)
        search.run(self._trials, options.sampler, options.seed, hints)

    def search_and_confirm(self) -> None:
        study = self._study
        self.search()
        while self._await_lead():
            if not study.decision_is_current:
                self._search.examine_all()
                ranked = self._with_newly_admitted([t.config for t in self._search.ranked()])
                measuring = self._measure, self._search.guard, self._deadline, self._progress
                confirmation = Confirmation(study, *measuring, self._options.seed)
                decision = confirmation.decide(ranked, self._search.expected_gain)
                if not study.lead(self._conclusions):
                    continue  # it was silent for so long that another has taken over
                study.decision = decision
            self._concluded = True
            if self._options.keep_text:
                self._keep_texts()
            return

    def hand_over(self) -> Result:
        """Write the winner's files, unless that is another worker's to do."""
        study, out = self._study, self._options.folder(self._study.name)
        self._rig.server.stop()
        study.catch_up()
        last_one = not study.crew.others() and study.conclusions == self._conclusions
        if not self._concluded and not last_one:
            self._progress.note("The winner's files are left to another worker.")
            return result_of(study)
        winner = study.trial(decision_of(study).winner).config
        model = self._rig.variants.model_for(winner)  # builds it if cleaned
        study.save_recipe(variant(winner), recipe_of(model))
        write_folder(Handover.of(study), out, self._progress)
        began_on, setup = study.record.gpu_ids, self._opening.setup
        if setup.installation.imposed and began_on != setup.gpu_ids and self._options.workers == 1:
            self._progress.warn(
                "ollama.env names the GPUs on which this study began, which aren't those that you "
                "have now. Edit it before you use it here."
            )
        study.out = str(out)
        result = result_of(study)
        write_note(study, result, (out / MODELFILE).read_text(encoding="utf-8"))
        if self._concluded:
            study.conclusions = self._conclusions + 1
        return result

    def _await_lead(self) -> bool:
        """True once the search is over and this one is to confirm; False if another has."""
        study, abandoned = self._study, len(self._study.abandoned)
        while True:
            study.catch_up()
            self._search.tell_of_new_trials()
            if len(study.abandoned) > abandoned:
                abandoned = len(study.abandoned)
                self.search()
                continue
            if study.conclusions != self._conclusions:
                if study.decided_at == study.searched:
                    return False
                self._conclusions = study.conclusions  # of a worker with a smaller budget
            if not study.running and study.lead(self._conclusions):
                return True
            self._rig.release()
            what = "the last trials of the others" if study.running else "another worker to confirm"
            self._progress.stage(f"Waiting for {what}")
            time.sleep(self._deadline.cap(POLL_SECONDS))

    def _measure(self, config: Config, **limits: Any) -> Outcome:
        """Notes how each variant is made as it is timed, so that any trial can be exported."""
        outcome = self._bench(config, **limits)
        if outcome.sample and self._rig.loaded:
            self._study.save_recipe(variant(config), recipe_of(self._rig.loaded.model))
        return outcome

    @cached_property
    def _search(self) -> Search:
        study, at_the_start = self._study, self._deadline.left
        guard = guard_for(study, self._opening.setup, self._options, self._progress)

        def reserve() -> tuple[float, float]:
            return time_to_keep(study, at_the_start), time_needed(study)[1]

        priors = InformedPriors(study.record)
        return Search(study, self._measure, guard, priors, self._deadline, self._progress, reserve)

    @cached_property
    def _trials(self) -> int:
        """Tell what the study will cost, and give the number of trials that the user agrees to."""
        study, progress, trials = self._study, self._progress, self._options.trials
        workers = max(self._options.workers, 1 + len(study.crew.others()))

        def seconds(trials: int) -> float:
            searching = Costs.of(study).search(trials - study.searched)
            return searching / workers + time_needed(study)[1]

        if trials <= study.searched or study.decision_is_current:
            return trials
        limit, shorter = self._options.seconds(), max(SHORT_PLAN_TRIALS, study.searched)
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

    def _with_newly_admitted(self, ranked: list[Config]) -> list[Config]:
        """The search drops a lossy change once it is refused, so it may never have met the best."""
        study = self._study
        admitted = [config for config in ranked if config in self._refused]
        others = [config for config in ranked if config not in self._refused]
        if not admitted or not others:
            return ranked
        crossed = study.space.choice_for(others[0] | study.evidence.lossy(admitted[0]))
        tried = [trial.config for trial in study.trials]
        is_new = crossed and study.space.can_run(crossed) and crossed not in tried
        return [crossed, *ranked] if crossed and is_new else ranked

    def _keep_texts(self) -> None:
        study = self._study
        texts = study.texts or Texts(self._rig.workload.given)
        with suppress(TrialFailed):
            for number in {0, decision_of(study).winner} - texts.answers.keys():
                config = study.trial(number).config
                texts.answers[number] = answers(self._rig, study.record.job, config)
        study.texts = texts
