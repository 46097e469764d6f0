"""What the terminal, the page and the dashboard all say about a result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from tuner.core.decision import Speedup, Verdict
from tuner.core.metrics import OBJECTIVES, Figures
from tuner.core.outcome import QUIET_LOAD, Status, Trial
from tuner.core.units import show_bytes, show_seconds
from tuner.knobs import ENV_PREFIX, Place, knob
from tuner.knobs import config as configs
from tuner.report import answers
from tuner.report.gpus import ends_a_spill, gpu_sentences
from tuner.report.levers import drafting_sentences, thinking_sentences
from tuner.study.notes import show_share, show_speedup
from tuner.study.result import Refused, Result
from tuner.study.study import Study
from tuner.study.verdict import decision_of

WORTH_SEARCHING = 0.1
TRADE_OFFS = (
    "Each is one sample, so it can look better than the winner, which was chosen on repeated "
    "timings and keeps no change that showed no gain."
)
_TRADED = {Status.OVER_LIMIT: " (over a limit)", Status.SMALLER_CONTEXT: " (holds less)"}
_WHERE = {
    Place.REQUEST: "Modelfile",
    Place.MODEL: "Modelfile",
    Place.SERVER: "server",
    Place.CLIENT: "your client",
}


@dataclass(frozen=True)
class ChangeRow:
    name: str
    before: str
    after: str
    share: str
    where: str
    worth: Speedup | None


def is_undecided(result: Result) -> bool:
    """Nothing is ahead of the user's settings, and the search doesn't show that nothing can be."""
    return result.verdict is Verdict.UNCONFIRMED and not result.changes


def gain(result: Result) -> str:
    clients = result.workload.concurrency
    load = f" for {clients} clients" if clients > 1 else ""
    return f"{show_speedup(result.speedup)} {OBJECTIVES[result.objective].gain_words}{load}"


def headline(result: Result) -> str:
    if is_undecided(result):
        beaten = "only an offer has" if result.offers else "nothing has"
        start = "Send one at a time for now" if result.workload.is_batch else "Not known yet"
        return f"{start}: {beaten} beaten your settings for {result.model} so far"
    if result.offers and result.verdict is Verdict.NO_GAIN:
        return f"No free gain: only an offer beats your settings for {result.model}"
    if result.verdict is Verdict.UNCONFIRMED and result.speedup.low is None:
        return f"Unconfirmed: trial {result.winner.trial} leads, but its gain is not measured yet"
    if result.workload.is_batch and result.verdict is Verdict.NO_GAIN:
        return f"Send one at a time: nothing that was tried is worth a change for {result.model}"
    if result.workload.is_batch and result.verdict is Verdict.FASTER:
        count = result.winner.clients if result.winner.clients > 1 else "one"
        return f"Send {count} at a time with these settings: {gain(result)}"
    metric, claim = OBJECTIVES[result.objective], gain(result)
    return {
        Verdict.FASTER: f"{'Faster' if metric.timed else 'Smaller'}: {result.model} is {claim}",
        Verdict.NO_GAIN: f"No gain: nothing that was tried is worth a change for {result.model}",
        Verdict.UNCONFIRMED: f"Unconfirmed: {result.model} may be {claim}",
        Verdict.WITHIN_LIMITS: f"Within your limits: {result.model} keeps them, and is {claim}",
        Verdict.UNMET: f"Limits not met: nothing that was tried for {result.model} keeps them",
    }[result.verdict]


def figure_rows(rows: Sequence[Figures]) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. A percentile has a column where every row has enough requests for it."""
    columns = {
        "latency": [show_seconds(row.latency) for row in rows],
        **{
            name: [show_seconds(getattr(row, name)) for row in rows]
            for name in ("p50", "p95", "p99")
            if all(getattr(row, name) for row in rows)
        },
        "first token": [show_seconds(row.first_token) for row in rows],
        "tokens/s": [f"{row.throughput:.1f}" for row in rows],
        "memory": [show_bytes(row.memory_bytes) if row.memory_bytes else "" for row in rows],
    }
    return list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)]


def trial_rows(
    study: Study, numbers: Sequence[int], winner: int
) -> tuple[list[str], list[list[str]]]:
    """At the pace of the study's first worker, as the front is."""
    trials, figures = [study.trial(number) for number in numbers], []
    for trial in trials:
        assert trial.outcome.sample
        own, pace = Figures.of([trial.outcome.sample]), study.pace(trial.machine_id)
        times = {"latency": own.latency / pace, "first_token": own.first_token / pace}
        percentiles = {"p50": None, "p95": own.p95 and own.p95 / pace, "p99": None}
        figures.append(replace(own, throughput=own.throughput * pace, **times, **percentiles))  # type: ignore[arg-type]
    headings, cells = figure_rows(figures)
    has_winner = decision_of(study).verdict.has_winner
    notes = [
        (changes_of(study, trial) or "your settings")
        + _TRADED.get(study.ruling(trial).status, "")
        + (" (the winner)" if trial.number == winner != 0 and has_winner else "")
        for trial in trials
    ]
    rows = [[str(n), *row, note] for n, row, note in zip(numbers, cells, notes, strict=True)]
    return ["trial", *headings, "changes"], rows


def front_with_winner(result: Result) -> list[int]:
    return list(dict.fromkeys([*result.front, *[result.winner.trial] * bool(result.changes)]))


def diagnosis(study: Study, result: Result) -> Iterator[str]:
    """Each fault of the user's own settings, and what became of it."""
    winner, baseline = study.trial(result.winner.trial).config, study.space.baseline
    for fault in result.diagnosed:
        cured = {name: winner[name] for name in fault.cure if winner[name] != baseline[name]}
        evidence = "" if fault.cause in answers.ANSWER_FAULTS else f"{fault.evidence} "
        who = "The winner" if result.verdict.has_winner else f"Trial {result.winner.trial}"
        remedy = f"{who} has {configs.describe(cured)}." if cured else f"Fix: {fault.fix}"
        if fault.cause == "cpu-spill" and not cured and ends_a_spill(study, result):
            remedy = "The winner fits."
        yield f"{fault.cause}: {evidence}{remedy}"


def ruled_out(result: Result) -> str:
    if result.gain_left is None:
        return ""
    sentence = (
        "Going by the trials, no other value of the knobs that were tried is likely to gain more "
        f"than {show_share(result.gain_left)}"
    )
    sentence += " for free" * bool(result.offers)
    if result.untried and result.verdict.has_winner:
        sentence += f". Not tried: {', '.join(n.removeprefix(ENV_PREFIX) for n in result.untried)}"
    if result.gain_left < WORTH_SEARCHING:
        return f"{sentence}."
    return f"{sentence}. To search further, run it again with --trials {len(result.trials) + 20}."


def nearest(study: Study, result: Result) -> str:
    if result.nearest is None:
        return ""
    trial = study.trial(result.nearest)
    return (
        f"The nearest is trial {trial.number} ({changes_of(study, trial) or 'your settings'}): "
        f"{study.ruling(trial).reason or 'it kept them once, but not when timed again'}."
    )


def changes_of(study: Study, trial: Trial) -> str:
    return configs.describe(configs.changes(trial.config, study.space.baseline))


def change_rows(study: Study, result: Result) -> Iterator[ChangeRow]:
    for change in result.changes:
        before = configs.show_value(change.before)
        if change.before is None and study.space.defaults.get(change.knob) is not None:
            before += f" ({configs.show_value(study.space.defaults[change.knob])})"
        unknown = "unclear" if change.worth else "not measured"
        share = unknown if change.share is None else f"{change.share:.0%}"
        if change.share is not None and change.worth and change.worth.low is None:
            share = f"est. {share}"
        if result.verdict is Verdict.WITHIN_LIMITS:
            share = "none shown"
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
        why = f"cosine {1 - entry.drift:.4f}"
        if entry.same_top_token is not None:
            added = entry.drift if entry.added_drift is None else entry.added_drift
            drift = f"drift {added:.3g}" + (
                " more than yours" if not math.isclose(added, entry.drift) else ""
            )
            why = f"{drift}, same top token {entry.same_top_token:.0%}"
    option = f" Admit it with {entry.admitted_by}." if entry.admitted_by else ""
    return f"{entry.changes}: {why}.{option}"


def assurances(study: Study, result: Result) -> Iterator[str]:
    evidence, winner = study.evidence, result.winner
    drift = evidence.drift(study.trial(winner.trial).config)
    if evidence.limits.max_drift is None:
        yield "Drift was not measured (--max-drift off)."
    elif evidence.drift_unavailable:
        yield f"Drift can't be measured: {evidence.drift_unavailable}. No lossy change could win."
    elif drift and evidence.reference and result.changes and study.record.profile.embeds:
        yield (
            f"Vectors: the mean cosine to those of {evidence.reference['quantization']} is "
            f"{1 - drift.mean_kl:.4f}, and the lowest {1 - max(drift.divergences):.4f}."
        )
    elif drift and evidence.reference and result.changes:
        own = f", yours {result.baseline.drift:.4f}" if result.baseline.drift else ""
        yield (
            f"Next-token predictions: drift {drift.mean_kl:.4f} "
            f"from {evidence.reference['quantization']}{own} "
            f"(limit {evidence.limits.max_drift:g}{' beyond yours' if own else ''}), same top "
            f"token {drift.same_top_token:.0%}."
        )
    for limit, stands in zip(evidence.limits.requirements, result.requirements, strict=True):
        over = f" over {winner.metrics.requests} requests" if limit.metric.timed else ""
        who = "It" if result.changes else "Yours"
        kept = f"{who} {'keeps' if stands.met else 'misses'} {limit}"
        yield f"{kept}: {limit.show(stands.value)}{over}."
    if winner.context and not study.record.profile.embeds:
        before = result.baseline.context
        lowered = f", down from {before}" if before and before > winner.context else ""
        each = " a slot" if winner.clients > 1 else ""
        yield f"The context is {winner.context} tokens{each}{lowered}, for a prompt and its answer."
    yield from _steady_load(study)
    yield from gpu_sentences(study, result)
    yield from drafting_sentences(study, result)
    yield from thinking_sentences(study, result)
    if winner.unverified:
        names = ", ".join(name.removeprefix(ENV_PREFIX) for name in winner.unverified)
        yield f"Ollama's log doesn't show whether {names} took effect."


def _steady_load(study: Study) -> Iterator[str]:
    samples = [sample for each in decision_of(study).rounds for sample in each.samples]
    loads = {
        "processors": [sample.other_cpu_load for sample in samples],
        "GPU": [sample.other_gpu_load or 0 for sample in samples],
    }
    for device, shares in loads.items():
        if shares and (usual := median(shares)) > QUIET_LOAD:
            yield f"All was timed beside other programs, which took {usual:.0%} of the {device}."
