"""How much time confirmation needs, and how much of a run is kept for it."""

from tuner.confirm import statistics
from tuner.confirm.slow_baseline import bounded_seconds
from tuner.confirm.stopping import StoppingRule
from tuner.core.outcome import Status
from tuner.study.costs import Costs
from tuner.study.offers import WORTH_A_PRICE
from tuner.study.study import Study
from tuner.workload.workload import BUNDLED

LONG_SECONDS = 1800
NEEDED_ROUNDS = 5  # of the last step; the steps before it give way when time is short
UNSTEADY = 1.12  # between two timings of the baseline; such a machine needs more rounds
DRIFT_TRIALS = 3  # what the winner's drift costs


def needed_rounds(study: Study) -> int:
    """Settled by the search alone, so that the rounds can't choose their own number."""
    if Costs.of(study).is_gain_large:
        return min(statistics.LOOKS)
    own = [[sample.seconds for sample in taken] for taken in study.baseline_samples().values()]
    unsteady = any(max(times) > UNSTEADY * min(times) for times in own)
    return statistics.ENOUGH_ROUNDS if unsteady else NEEDED_ROUNDS


def time_needed(study: Study) -> tuple[float, float]:
    """The seconds that confirmation can't do without, and those that it usually takes."""
    costs = Costs.of(study)
    rounds = (needed_rounds(study) + 1) * costs.round  # the last compares the answers
    least = rounds + DRIFT_TRIALS * costs.trial
    usual = least + 3 * costs.whole_sample + 20 * costs.trial
    if costs.is_baseline_far_slower:
        least = min(least, bounded_seconds(costs) + DRIFT_TRIALS * costs.trial)
    offer = time_for_an_offer(study)
    return least + offer, usual + offer


def time_for_an_offer(study: Study) -> float:
    """A smaller context can gain far more than the winner, so its rounds get time too."""
    best = study.cost(study.admitted()[0])
    smaller = study.refused_as(Status.SMALLER_CONTEXT)
    if all(WORTH_A_PRICE * study.cost(trial) > best for trial in smaller):
        return 0
    costs = Costs.of(study)
    return NEEDED_ROUNDS * costs.round + DRIFT_TRIALS * costs.trial


def time_to_keep(study: Study, seconds: float) -> float:
    """Of a run that may take so long. A search that is starved leaves nothing to confirm."""
    least, usual = time_needed(study)
    costs = Costs.of(study)
    if costs.is_baseline_far_slower:
        return min(usual, seconds * 2 / 3)  # beside that gain, more search adds little
    if costs.is_gain_large:
        return min(least, seconds * 2 / 3)
    return min(usual, max(seconds / 3, min(least, seconds / 2)))


def stopping_rule(study: Study) -> StoppingRule:
    """A gain that is still in doubt after many slow rounds isn't worth more of them."""
    max_rounds = max(LONG_SECONDS / Costs.of(study).round, statistics.PATIENT_ROUNDS)
    if any(prompt.source == BUNDLED for prompt in study.record.prompts):
        max_rounds = min(max_rounds, statistics.MANY_ROUNDS)  # a made-up prompt earns no long wait
    return StoppingRule(max_rounds)
