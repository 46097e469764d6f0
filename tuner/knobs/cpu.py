"""How the CPU does its part of the work."""

from tuner.knobs.definition import Knob, Place, Prior
from tuner.knobs.facts import Facts


def _thread_counts(facts: Facts) -> list[int]:
    if not (facts.is_spilled or facts.slow_gpu):
        return []  # the GPUs do all the work
    counts = {facts.cores // 2, facts.cores * 3 // 4, facts.cores, facts.threads}
    counts.add(min(facts.performance_cores, facts.cores))
    return [count for count in sorted(counts) if count]


def _risk_of_guessing(knows_cores: bool) -> str:
    return "" if knows_cores else "the server's cores are unknown; a space may name values"


NUM_THREAD = Knob(
    "num_thread",
    int,
    Place.REQUEST,
    "The threads that compute on the CPU.",
    auto=_thread_counts,
    flags=("-t", "--threads"),
    always_read=True,
    takes_memory=False,
    same_at_any_depth=True,
    prior=Prior(0.12, 0.15, memory=0.005),
    shared_risk=_risk_of_guessing,
)
