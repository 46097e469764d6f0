"""When drafting has had its chance."""

from tuner.core.outcome import Trial
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.study.study import Study

CHANCES = 2
LEAST_ACCEPTED_SHARE = 0.25  # of an answer's tokens; with fewer, any lead is the machine's noise


def adds_drafting(study: Study, config: Config) -> bool:
    return bool(configs.drafting(configs.changes(config, study.space.baseline)))


def is_drafting_spent(study: Study) -> bool:
    """Whether it has had its trials, and made no answer faster."""
    tried = [trial for trial in study.trials if adds_drafting(study, trial.config)]
    running = sum(adds_drafting(study, config) for config in study.running)
    return len(tried) + running >= CHANCES and not any(_paid(study, trial) for trial in tried)


def _paid(study: Study, trial: Trial) -> bool:
    if not (sample := trial.outcome.sample):
        return False
    written = sum(timing.answer_tokens for timing in sample.timings)
    # A log that counts no drafts can't speak against them.
    if sample.drafted_tokens and sample.accepted_tokens < LEAST_ACCEPTED_SHARE * written:
        return False
    plain = [t for t in study.trials if t.outcome.sample and not adds_drafting(study, t.config)]
    alike = [t for t in plain if configs.variant(t.config) == configs.variant(trial.config)]
    samples = filter(None, (other.outcome.sample for other in alike or plain))
    return all(sample.answer_seconds < other.answer_seconds for other in samples)
