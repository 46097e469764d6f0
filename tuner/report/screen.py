"""A study's result on one screen."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tuner.core import config as configs
from tuner.core.decision import Verdict
from tuner.core.knobs import ENV_PREFIX, Place, knob
from tuner.core.units import show_seconds
from tuner.report.console import console
from tuner.study.result import Result, Timed, show_speedup
from tuner.study.study import Study

_WHERE = {Place.REQUEST: "Modelfile", Place.MODEL: "Modelfile", Place.SERVER: "server"}


def show(parts: Sequence[RenderableType]) -> None:
    screen = console()
    for part in parts:
        # Commands stay on one line, so that they can be copied; prose and tables fit the screen.
        screen.print(part, soft_wrap=isinstance(part, str))


def result_screen(
    study: Study, result: Result, next_steps: Sequence[tuple[str, list[str]]]
) -> list[RenderableType]:
    record = study.record
    parts: list[RenderableType] = [""]
    if record.context_raised:
        parts += [Text(record.context_raised, "yellow"), ""]
    parts += [*_verdict(result), "", _times(result)]
    if result.changes:
        parts += ["", _changes(study, result)]
    parts += ["", Text(" ".join(_assurances(study, result)))]
    parts += [Text(caveat, "yellow") for caveat in record.caveats]
    if result.refused:
        parts += ["", Text("Faster in the search, but refused", "bold"), *_refused(result)]
    if next_steps:
        parts += ["", *steps(next_steps)]
    footer = (
        f"Study {result.study}: {len(result.trials)} trials with Ollama {record.ollama_version}"
    )
    return [*parts, "", Text(f"{footer} on {record.machine.describe()}.", "dim")]


def steps(listed: Sequence[tuple[str, list[str]]]) -> Iterator[RenderableType]:
    for sentence, commands in listed:
        yield Text(sentence)
        yield from (f"  {command}" for command in commands)


def table(*columns: str) -> Table:
    """A column whose name ends in `>` is aligned to the right."""
    made = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for name in columns:
        right = name.endswith(">")
        made.add_column(name.rstrip(">"), justify="right" if right else "left", overflow="fold")
    return made


def trials_table(study: Study) -> Table:
    listed = table("trial>", "time>", "drift>", "changes", "outcome")
    for trial in study.trials:
        outcome, drift = trial.outcome, study.evidence.drift(trial.config)
        noisy = ", noisy" if outcome.sample and outcome.sample.noisy else ""
        listed.add_row(
            str(trial.number),
            show_seconds(trial.seconds) if outcome.sample else "",
            f"{drift.mean_kl:.4f}" if drift and outcome.sample else "",
            configs.describe(configs.changes(trial.config, study.space.baseline)) or "none",
            f"{outcome.status}{noisy}" + (f": {outcome.reason}" if outcome.reason else ""),
        )
    return listed


def _verdict(result: Result) -> Iterator[Text]:
    gain = show_speedup(result.speedup)
    if result.verdict is Verdict.FASTER:
        rounds = f", over {result.rounds} paired rounds."
        yield Text.assemble((f"Faster: {result.model} is {gain} as fast", "bold green"), rounds)
    elif result.verdict is Verdict.NO_GAIN:
        yield Text(f"No gain: your settings for {result.model} are already as good.", "bold")
    else:
        yield Text(f"Unconfirmed: {result.model} may be {gain} as fast.", "bold yellow")
    if result.note:
        yield Text(result.note)


def _times(result: Result) -> Table:
    size = result.workload
    times = table(
        "", f"prompt, {size.prompt_tokens} tokens>", f"answer, {size.answer_tokens}>", "call>"
    )

    def add(label: str, timed: Timed) -> None:
        seconds = timed.prompt_seconds, timed.answer_seconds, timed.seconds
        times.add_row(label, *map(show_seconds, seconds))

    add("before" if result.changes else "now", result.baseline)
    if result.changes:
        add("after", result.winner)
    return times


def _changes(study: Study, result: Result) -> Table:
    changes = table("change", "from", "to", "share of gain>", "set in")
    for change in result.changes:
        before = configs.show_value(change.before)
        if change.before is None and change.knob in study.space.defaults:
            before += f" ({configs.show_value(study.space.defaults[change.knob])})"
        share = "not measured" if change.share is None else f"{change.share:.0%}"
        changes.add_row(
            change.knob.removeprefix(ENV_PREFIX),
            before,
            configs.show_value(change.after),
            "fixed by you" if change.knob in study.space.fixed else share,
            _WHERE[knob(change.knob).place],
        )
    return changes


def _assurances(study: Study, result: Result) -> Iterator[str]:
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
    if winner.unverified:
        names = ", ".join(name.removeprefix(ENV_PREFIX) for name in winner.unverified)
        yield f"Ollama's log doesn't show whether {names} took effect."


def _refused(result: Result) -> Iterator[RenderableType]:
    for entry in result.refused:
        why = entry.reason
        if entry.admitted_by and entry.drift is not None:
            why = f"drift {entry.drift:.3g}, same top token {entry.same_top_token:.0%}"
        option = f" Admit it with {entry.admitted_by}." if entry.admitted_by else ""
        yield Padding(
            Text(f"{entry.changes}: {entry.ratio:.2f}×, {why}.{option}"), (0, 0, 0, 2), expand=False
        )
