"""The main job: baseline, search, confirmation, and the winner's files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.confirm.confirmation import Confirmation, time_needed
from tuner.core.config import Config
from tuner.core.deadline import Deadline, OutOfTime
from tuner.core.errors import BadInput, TunerError, did_you_mean
from tuner.core.outcome import Outcome, TrialFailed
from tuner.core.progress import Progress
from tuner.core.units import show_seconds
from tuner.export.folder import MODELFILE, require_ours, write_folder
from tuner.export.handover import Handover
from tuner.export.recipe import recipe_of
from tuner.jobs.guarding import guard_for
from tuner.jobs.hosting import ollama_for
from tuner.jobs.opening import earlier_winner, open_study
from tuner.jobs.options import Options
from tuner.jobs.setup import Setup
from tuner.measure.answers import answers
from tuner.measure.bench import Bench
from tuner.report.dashboard import write_note
from tuner.search.priors import InformedPriors
from tuner.search.search import Search
from tuner.space.spec import load_spec
from tuner.study.costs import Costs
from tuner.study.records import Texts
from tuner.study.result import Result, decision_of, result_of
from tuner.study.storage import Storage
from tuner.study.study import Study

LONG_STUDY_SECONDS = 30 * 60
SHORT_PLAN_TRIALS = 12
CLOSING_SECONDS = 2  # of --timeout, for starting up, stopping the server and writing the files


class Interrupted(KeyboardInterrupt):
    """The run was stopped, after the best so far was written."""

    def __init__(self, result: Result) -> None:
        self.result = result


class _NotingBench(Bench):
    """Notes how each variant is made as it is timed, so that any trial can be exported."""

    def __init__(self, study: Study, setup: Setup) -> None:
        super().__init__(setup.rig, study.record.job, study.space.baseline, setup.machine.gpus)
        self._study = study

    def __call__(self, config: Config, **limits: Any) -> Outcome:
        outcome = super().__call__(config, **limits)
        if outcome.sample and self.rig.loaded:
            self._study.save_recipe(str(config["quantization"]), recipe_of(self.rig.loaded.model))
        return outcome


def tune(**options: Any) -> Result:
    """Search, confirm, write the winner's files, and return the result.

    The keywords are the options of `tune run`, and docs/reference.md lists them. Nothing is
    printed. Raises BadInput for what the caller can correct, and TunerError for the rest.
    """
    known = Options.__dataclass_fields__
    for name in options.keys() - known.keys():
        raise BadInput(f"tune() has no keyword {name}.{did_you_mean(name, known)}")
    return run(Options(**options), Progress())


def run(options: Options, progress: Progress) -> Result:
    seconds, _ = options.seconds(), options.limits()
    deadline = Deadline(seconds and seconds - CLOSING_SECONDS)
    spec, workload = load_spec(options.space), options.workload()
    if options.out:
        require_ours(Path(options.out).expanduser())
    try:
        with (
            Storage(options.storage).opened(writing=True) as storage,
            ollama_for(options, workload, progress, deadline) as setup,
        ):
            study, out = open_study(options, setup, spec, storage, progress)
            try:
                with suppress(OutOfTime):
                    _search_and_confirm(study, setup, options, storage, progress)
            except KeyboardInterrupt:
                raise Interrupted(_hand_over(study, setup, out, progress)) from None
            return _hand_over(study, setup, out, progress)
    except OutOfTime:
        raise TunerError(
            "The time ran out before your own settings were timed. Give a longer --timeout."
        ) from None
    except OSError as error:
        raise TunerError(
            f"{error}. Finished trials are kept: fix it, and run this again."
        ) from error


def _search_and_confirm(
    study: Study, setup: Setup, options: Options, storage: Storage, progress: Progress
) -> None:
    rig, record, deadline = setup.rig, study.record, setup.rig.server.deadline
    refused = [trial.config for trial in study.trials if study.evidence.refusal(trial.config)]
    guard = guard_for(study, setup, options, progress)
    bench = _NotingBench(study, setup)
    at_the_start = deadline.left

    def reserve() -> tuple[float, float]:
        least, usual = time_needed(study)
        return max(least, min(usual, at_the_start / 2)), usual

    search = Search(study, bench, guard, InformedPriors(record), deadline, progress, reserve)
    trials = _plan(study, options, progress)
    search.run(trials, options.sampler, options.seed, earlier_winner(study, storage))
    if not study.decision_is_current:
        ranked = [trial.config for trial in search.ranked()]
        confirmation = Confirmation(study, bench, guard, deadline, progress, options.seed)
        ranked = _with_newly_admitted(study, ranked, refused)
        study.decision = confirmation.decide(ranked, search.expected_gain)
    if options.keep_text:
        prompts = [request.prompt for request in rig.workload.requests]
        texts = study.texts or Texts(prompts)
        with suppress(TrialFailed):
            for number in {0, decision_of(study).winner} - texts.answers.keys():
                texts.answers[number] = answers(rig, record.job, study.trial(number).config)
        study.texts = texts


def _plan(study: Study, options: Options, progress: Progress) -> int:
    """Tell what the study will cost, and give the number of trials that the user agrees to."""

    def seconds(trials: int) -> float:
        return Costs.of(study).search(trials - study.searched) + time_needed(study)[1]

    trials, limit = options.trials, options.seconds()
    if trials <= study.searched or study.decision_is_current:
        return trials
    expected = min(seconds(trials), limit or seconds(trials))
    progress.note(f"Up to {trials} trials and confirmation: about {show_seconds(expected)}.")
    shorter = max(SHORT_PLAN_TRIALS, study.searched)
    if not limit and expected > LONG_STUDY_SECONDS and shorter < trials:
        plan = (
            f"{shorter} trials usually find most of the gain, in {show_seconds(seconds(shorter))}"
        )
        if progress.ask(f"{plan}. Run that shorter plan?"):
            return shorter
        progress.note(f"{plan}. Ctrl-C gives the best so far, and the same command resumes.")
    return trials


def _with_newly_admitted(study: Study, ranked: list[Config], refused: list[Config]) -> list[Config]:
    """The search drops a lossy change once it is refused, so it may never have met the best."""
    admitted = [config for config in ranked if config in refused]
    others = [config for config in ranked if config not in refused]
    if not admitted:
        return ranked
    crossed = study.space.choice_for(others[0] | study.evidence.lossy(admitted[0]))
    tried = [trial.config for trial in study.trials]
    is_new = crossed and study.space.can_run(crossed) and crossed not in tried
    return [crossed, *ranked] if crossed and is_new else ranked


def _hand_over(study: Study, setup: Setup, out: Path, progress: Progress) -> Result:
    setup.rig.server.stop()
    winner = str(study.trial(decision_of(study).winner).config["quantization"])
    study.save_recipe(winner, recipe_of(setup.rig.variants.get(winner)))  # builds it if cleaned
    write_folder(Handover.of(study), out, progress)
    study.out = str(out)
    result = result_of(study)
    write_note(study, result, (out / MODELFILE).read_text(encoding="utf-8"))
    return result
