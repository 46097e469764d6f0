"""What a saved log shows of the server before it last started. A restart may have mended that."""

from dataclasses import replace

from tuner.diagnose.case import Case
from tuner.diagnose.diagnosis import Diagnosis, findings_of, ranked
from tuner.ollama.log.events import KilledForMemory
from tuner.ollama.log.stream import SavedLog


def with_earlier_runs(diagnosis: Diagnosis, log: SavedLog) -> Diagnosis:
    if not (previous := log.previous):
        return diagnosis
    findings, unjudged = diagnosis.findings, log.earlier_runs
    # Nothing shows a cure until a model is loaded, and a server that was killed wasn't mended.
    if not log.latest.loads or previous.events.last(KilledForMemory):
        known = {finding.cause for finding in findings}
        findings = findings + [
            replace(finding, evidence=f"This was before the last restart. {finding.evidence}")
            for finding in findings_of(Case(previous, kind=previous.kind))
            if finding.fault and finding.cause not in known
        ]
        unjudged -= 1
    gaps = []
    if unjudged:
        failed = f", in which {log.earlier_failures} of the requests failed"
        runs = f"{unjudged} earlier run{'s' * (unjudged > 1)} of the server"
        gaps.append(f"{runs}{failed * bool(log.earlier_failures)}; cut the log to judge one")
    return replace(diagnosis, findings=ranked(findings), unseen=diagnosis.unseen + gaps)
