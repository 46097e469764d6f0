"""What the terminal, the page and the dashboard all say about a result."""

from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core import config as configs
from tuner.core.decision import Speedup, Verdict
from tuner.core.knobs import ENV_PREFIX, Place, knob
from tuner.core.outcome import Trial
from tuner.report.gpus import gpu_sentences
from tuner.study.result import Refused, Result, show_speedup
from tuner.study.study import Study

_WHERE = {Place.REQUEST: "Modelfile", Place.MODEL: "Modelfile", Place.SERVER: "server"}


@dataclass(frozen=True)
class ChangeRow:
    name: str
    before: str
    after: str
    share: str
    where: str
    worth: Speedup | None


def headline(result: Result) -> str:
    gain = show_speedup(result.speedup)
    if result.verdict is Verdict.FASTER:
        return f"Faster: {result.model} is {gain} as fast"
    if result.verdict is Verdict.NO_GAIN:
        return f"No gain: your settings for {result.model} are already as good"
    return f"Unconfirmed: {result.model} may be {gain} as fast"


def changes_of(study: Study, trial: Trial) -> str:
    return configs.describe(configs.changes(trial.config, study.space.baseline))


def change_rows(study: Study, result: Result) -> Iterator[ChangeRow]:
    for change in result.changes:
        before = configs.show_value(change.before)
        if change.before is None and change.knob in study.space.defaults:
            before += f" ({configs.show_value(study.space.defaults[change.knob])})"
        share = "not measured" if change.share is None else f"{change.share:.0%}"
        yield ChangeRow(
            change.knob.removeprefix(ENV_PREFIX),
            before,
            configs.show_value(change.after),
            "fixed by you" if change.knob in study.space.fixed else share,
            _WHERE[knob(change.knob).place],
            change.worth,
        )


def refusal(entry: Refused) -> str:
    why = entry.reason
    if entry.admitted_by and entry.drift is not None:
        why = f"drift {entry.drift:.3g}, same top token {entry.same_top_token:.0%}"
    option = f" Admit it with {entry.admitted_by}." if entry.admitted_by else ""
    return f"{entry.changes}: {entry.ratio:.2f}×, {why}.{option}"


def assurances(study: Study, result: Result) -> Iterator[str]:
    evidence, winner = study.evidence, result.winner
    drift = evidence.drift(study.trial(winner.trial).config)
    if evidence.limits.max_drift is None:
        yield "Answers were not compared (--max-drift off)."
    elif evidence.blind:
        yield f"Drift can't be measured: {evidence.blind}. No lossy change could win."
    elif drift and evidence.reference and result.changes:
        own = f", yours {result.baseline.drift:.4f}" if result.baseline.drift else ""
        yield (
            f"Answers: drift {drift.mean_kl:.4f} from {evidence.reference['quantization']}{own} "
            f"(limit {evidence.limits.max_drift:g}{' beyond yours' if own else ''}), same top "
            f"token {drift.same_top_token:.0%}."
        )
    if evidence.limits.check and result.changes and result.verdict is Verdict.FASTER:
        yield "It passed your check."
    if winner.context:
        before = result.baseline.context
        lowered = f", down from {before}" if before and before > winner.context else ""
        room = winner.context - result.workload.answer_tokens
        yield f"The context is {winner.context} tokens{lowered}: prompts of up to {room} fit."
    yield from gpu_sentences(study, result)
    if winner.unverified:
        names = ", ".join(name.removeprefix(ENV_PREFIX) for name in winner.unverified)
        yield f"Ollama's log doesn't show whether {names} took effect."
