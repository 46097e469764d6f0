"""The diagnosis with which a study begins, and the cures that it can try."""

from contextlib import suppress
from dataclasses import dataclass, replace

from tuner.commands.steps.server_setup import ServerSetup
from tuner.core.errors import TunerError
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.diagnose import gather
from tuner.diagnose.case import Case
from tuner.diagnose.diagnosis import CHEAP_RULES, findings_of
from tuner.knobs import Place, knob
from tuner.knobs.config import describe
from tuner.space.spec import Spec
from tuner.study.records import Fault

# Uncured, no search finds its way out of the first, and under the second a call can take hours.
_WORTH_STOPPING = ("gpu-unused", "too-many-threads")


@dataclass(frozen=True)
class Preflight:
    case: Case
    faults: list[Fault]

    @property
    def cures(self) -> Config:
        return {name: value for fault in self.faults for name, value in fault.cure.items()}

    def faults_with(self, cures: Config) -> list[Fault]:
        """With the cures as the search space came to have them."""
        return [
            replace(fault, cure={name: cures[name] for name in fault.cure if name in cures})
            for fault in self.faults
        ]


def check_first(
    setup: ServerSetup, own: Config, spec: Spec, server_changes: bool, progress: Progress
) -> Preflight:
    """Takes one load of the user's own settings, which stays for the first call."""
    case = _case(setup, own, progress)

    def may_try(name: str, value: object) -> bool:
        is_free = name not in case.client_options
        is_free &= server_changes or knob(name).place is not Place.SERVER
        asked = spec.get(name, [])
        return is_free and (asked == "auto" or (len(asked) > 1 and value in list(asked)))

    faults = []
    for finding in findings_of(case, CHEAP_RULES):
        cure = {name: value for name, value in finding.cure.items() if may_try(name, value)}
        faults.append(Fault(finding.cause, finding.evidence, finding.fix, cure))
        remedy = f"The search starts with {describe(cure)}." if cure else f"Fix: {finding.fix}"
        if "num_ctx" in cure:
            remedy = "The search starts with a smaller one."
        elif finding.cause == "cpu-spill" and not cure and may_try("fit_margin", None):
            remedy = "The search looks for settings that fit."
        progress.warn(f"{finding.cause}: {finding.evidence} {remedy}")
    grave = next((f.cause for f in faults if f.cause in _WORTH_STOPPING and not f.cure), None)
    if grave and progress.ask(f"Stop here, to fix {grave} first?"):
        raise TunerError(f"Stopped for {grave}. Fix it, and run this again.")
    return Preflight(case, faults)


def _case(setup: ServerSetup, own: Config, progress: Progress) -> Case:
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
    return case
