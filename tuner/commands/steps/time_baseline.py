"""The study's first trial. Where cures are known to be far faster, it is not waited for."""

from dataclasses import replace

from tuner.commands.options import Options
from tuner.commands.steps.server_setup import ServerSetup
from tuner.confirm.slow_baseline import patience_for
from tuner.core.errors import TunerError
from tuner.core.metrics import LATENCY
from tuner.core.outcome import Outcome, Sample, Status, Timing
from tuner.core.profile import WorkloadProfile
from tuner.core.requirement import requests_needed
from tuner.measure.calibration import Calibration, baseline_failed
from tuner.measure.retries import outcome_with_retry
from tuner.measure.trial_runner import TrialRunner


def may_cut_off(setup: ServerSetup, options: Options) -> bool:
    """A bound is one on latency alone, and a shared server works on at a call that is left."""
    is_plain = options.metric is LATENCY and not options.limits.requirements
    return is_plain and options.concurrency == 1 and setup.server.traits.can_restart


def time_baseline(
    setup: ServerSetup, found: Calibration, options: Options
) -> tuple[Outcome, WorkloadProfile]:
    """The profile then has the baseline's own time."""
    profile = found.profile
    fewest = requests_needed(options.limits.requirements)
    runner = TrialRunner(setup.server, profile, found.baseline, setup.machine.gpus, fewest)
    patience = patience_for(profile.call_seconds) if found.is_cured else None
    outcome = outcome_with_retry(lambda: runner(found.baseline, give_up_after=patience))
    if outcome.status is Status.TOO_SLOW and outcome.gave_up_after:
        sample = _cut_off(outcome.gave_up_after, profile)
        outcome = replace(outcome, status=Status.MEASURED, reason="", sample=sample)
    if not outcome.sample:
        raise baseline_failed(outcome.status, outcome.reason)
    if not options.metric.timed and not outcome.sample.memory_bytes:
        raise TunerError("This Ollama gives no figure for memory. Choose another --objective.")
    if found.is_cured:
        seconds = max(profile.call_seconds, *outcome.sample.latencies)
        profile = replace(profile, call_seconds=seconds)
    return outcome, profile


def _cut_off(seconds: float, profile: WorkloadProfile) -> Sample:
    """Only the whole time means anything."""
    first_token = seconds / 2 if profile.answer_tokens > 1 else seconds
    timing = Timing(first_token, seconds, max(profile.prompt_tokens), profile.answer_tokens)
    return Sample([timing], profile.answer_tokens, cut_off=True)
