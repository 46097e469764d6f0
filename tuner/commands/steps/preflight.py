"""The cheap part of a diagnosis, before a study spends hours on a server that has a fault."""

from contextlib import suppress
from dataclasses import replace

from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.errors import TunerError
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.diagnose import gather
from tuner.diagnose.case import Case
from tuner.diagnose.diagnosis import CHEAP_RULES, findings_of

# No search finds its way out of the first, and under the second the first call can take hours.
_WORTH_STOPPING = ("gpu-unused", "too-many-threads")


def check_first(setup: ServerSetup, own: Config, progress: Progress) -> Case:
    """Takes one load of the user's own settings, which stays for the first call."""
    server = setup.server
    progress.stage("Checking your current settings")
    case = gather.of_call(server.variants.model, server.workload)
    # The first call reports a failure to load, with its remedy.
    with suppress(TrialFailed), server.load(own, fresh=False):
        case = replace(case, listed=next(iter(server.client.loaded()), {}))
        if server.installation:
            case = gather.with_private_server(
                case, server.installation, server.history(), server.processes()
            )
        elif server.service:
            case = gather.with_service(case, server.service)
    findings = findings_of(case, CHEAP_RULES)
    for finding in findings:
        progress.warn(f"{finding.cause}: {finding.evidence} Fix: {finding.fix}")
    grave = next((f.cause for f in findings if f.cause in _WORTH_STOPPING), None)
    if grave and progress.ask(f"Stop here, to fix {grave} first?"):
        raise TunerError(f"Stopped for {grave}. Fix it, and run this again.")
    return case
