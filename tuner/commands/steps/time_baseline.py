"""The study's first trial. Where cures are known to be far faster, it is not waited for."""

from dataclasses import replace

from tuner.commands.options import Options
from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.errors import TunerError
from tuner.core.metrics import LATENCY
from tuner.core.outcome import Outcome, Status
from tuner.core.profile import WorkloadProfile
from tuner.core.requirement import requests_needed
from tuner.measure.calibration import Calibration, baseline_failed
from tuner.measure.trial_runner import TrialRunner
from tuner.study.budget import patience_for


def may_cut_off(setup: ServerSetup, options: Options) -> bool:
    """Abort a slow baseline only when tuning latency on a private server.

    A shared server keeps processing an aborted request.
    """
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
    outcome = runner(found.baseline, give_up_after=patience)
    if outcome.status is Status.TOO_SLOW and outcome.gave_up_after:
        return outcome, replace(profile, call_seconds=outcome.gave_up_after)
    if not outcome.sample:
        raise baseline_failed(outcome.status, outcome.reason)
    if not options.metric.timed and not outcome.sample.memory_bytes:
        raise TunerError("This Ollama gives no figure for memory. Choose another --objective.")
    if found.is_cured:
        seconds = max(profile.call_seconds, *outcome.sample.latencies)
        profile = replace(profile, call_seconds=seconds)
    return outcome, profile
