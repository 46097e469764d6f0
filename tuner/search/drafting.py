"""Which ways of speculative decoding have shown that they don't act on this workload."""

from collections import defaultdict

from tuner.core.outcome import Trial
from tuner.core.values import Config, Value
from tuner.knobs import config as configs
from tuner.study.study import Study

TRIALS_OF_A_DRAFTER = 3
LEAST_ACCEPTED_SHARE = 0.05  # With fewer of an answer's tokens, any lead is the timing's noise.


def idle_drafters(study: Study) -> list[Config]:
    """Each has had several answers, and Ollama's log shows hardly a token of them accepted."""
    trials: dict[tuple[str, Value], list[Trial]] = defaultdict(list)
    for trial in study.trials:
        changed = configs.changes(trial.config, study.space.baseline)
        for name, value in configs.drafting(changed).items():
            if name not in trial.outcome.unverified and name not in study.space.fixed:
                trials[name, value].append(trial)
    return [dict([change]) for change, tried in trials.items() if _is_idle(tried)]


def _is_idle(trials: list[Trial]) -> bool:
    samples = [trial.outcome.sample for trial in trials if trial.outcome.sample]
    written = sum(timing.answer_tokens for sample in samples for timing in sample.timings)
    is_varied = len(samples) >= TRIALS_OF_A_DRAFTER and len({trial.seed for trial in trials}) > 1
    return is_varied and sum(s.accepted_tokens for s in samples) < LEAST_ACCEPTED_SHARE * written
