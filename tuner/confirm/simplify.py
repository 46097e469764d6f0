"""Taking back each change of a configuration that adds nothing."""

import math
from collections.abc import Collection

from tuner.core.decision import Speedup
from tuner.core.outcome import Status, Trial
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.knobs import knob
from tuner.knobs.table import IMPLIED
from tuner.search.search import Search
from tuner.search.surrogate import Lead
from tuner.study.comparison import WORTHWHILE_GAIN
from tuner.study.costs import Costs
from tuner.study.eligibility import rule_on_config, rule_on_trial
from tuner.study.evidence import Limits

WORTH_A_LINE = 0.015  # A change must add this share to keep its line in the Modelfile.
MAX_TRIALS_OF_A_CHANGE = 4


def simplified(search: Search, trial: Trial, limits: Limits, kept: Collection[str] = ()) -> Trial:
    """The changes in `kept` stay. A change is dropped only once the rest was timed without it."""
    study = search.study
    changed = configs.changes(trial.config, study.space.baseline).keys()
    names = changed - study.space.fixed.keys() - {*kept}
    # What may harm goes first, and what another change may need goes last.
    order = sorted(names, key=lambda name: (name in IMPLIED, not knob(name).changes_answers, name))
    for name in order:
        without = _without(search, trial.config, name, limits)
        if not without or without == study.space.baseline:  # The rounds judge the last change.
            continue
        _settle(search, trial.config, without, name)
        plainer = study.timed_trial(without)
        lead = search.surrogates().lead(trial.config, without)
        if not plainer or _earns_its_line(lead, name):
            continue
        least, pace = study.least_context(limits), study.pace(plainer.machine_id)
        if not rule_on_trial(plainer, study.evidence, least, pace, limits).is_refusal:
            trial = plainer
    return trial


def _settle(search: Search, config: Config, without: Config, name: str) -> None:
    """It times the two again while a change's worth is in doubt and the budget allows."""
    study = search.study
    for _ in range(MAX_TRIALS_OF_A_CHANGE):
        lead = search.surrogates().lead(config, without)
        is_doubtful = not _earns_its_line(lead, name, 1) and lead.mean < math.log(WORTHWHILE_GAIN)
        is_doubtful &= lead.mean > 2 * WORTH_A_LINE or not study.measurements_of(without)
        has_time = search.budget.allows(
            Costs.of(study).trial, search.extra_trials * 2, is_promising=True
        )
        # No change is dropped on an estimate alone, and none that can alter answers is kept on one.
        is_needed = _can_alter_answers(name) or not _earns_its_line(lead, name)
        is_needed &= not study.timed_trial(without) and len(study.measurements_of(without)) < 2
        if not (is_needed or (is_doubtful and has_time)):
            return
        search.progress.stage(f"Checking what {name} adds")
        less_known = min(without, config, key=lambda each: len(study.measurements_of(each)))
        outcome = search.try_once(without if is_needed else less_known).outcome
        if not outcome.sample and outcome.status is not Status.TOO_SLOW:
            return


def worth_of_changes(search: Search, config: Config, limits: Limits) -> dict[str, Speedup | None]:
    """These are estimates from all measurements, and so have no interval."""
    space, worth = search.study.space, dict[str, Speedup | None]()
    for name in configs.changes(config, space.baseline).keys() - space.fixed.keys():
        without = _without(search, config, name, limits)
        lead = search.surrogates().lead(config, without) if without else None
        worth[name] = Speedup(math.exp(lead.mean)) if lead else None
    return worth


def _without(search: Search, config: Config, name: str, limits: Limits) -> Config | None:
    space, evidence = search.study.space, search.study.evidence
    without = config | {name: space.baseline[name]}
    is_possible = (
        space.can_run(without) and not rule_on_config(without, evidence, limits).is_refusal
    )
    return without if is_possible else None


def _can_alter_answers(name: str) -> bool:
    return knob(name).changes_answers or knob(name).drafts


def _earns_its_line(lead: Lead, name: str, deviations: float = 0.3) -> bool:
    """A change that can alter answers, or costs something else, must show its gain more clearly."""
    is_costly = knob(name).costly_to_keep or _can_alter_answers(name)
    return lead.at(-deviations - 0.7 * is_costly) > WORTH_A_LINE
