"""A study's result on one screen."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tuner.core.decision import Speedup, Verdict
from tuner.core.units import show_seconds
from tuner.report import words
from tuner.report.console import console
from tuner.study.result import Result, Timed, show_speedup
from tuner.study.study import Study

_STYLES = {
    Verdict.FASTER: "bold green",
    Verdict.NO_GAIN: "bold",
    Verdict.UNCONFIRMED: "bold yellow",
}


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
    parts += ["", Text(" ".join(words.assurances(study, result)))]
    parts += [Text(caveat, "yellow") for caveat in record.caveats]
    if result.refused:
        parts += ["", Text("Faster in the search, but refused", "bold")]
        parts += [_indented(words.refusal(entry)) for entry in result.refused]
    if next_steps:
        parts += ["", *steps(next_steps)]
    footer = (
        f"Study {result.study}: {len(result.trials)} trials with Ollama {record.ollama_version}"
    )
    return [*parts, "", Text(f"{footer} on {record.machine.describe()}.", "dim")]


def verification(
    result: Result, before: Speedup | None, timed_on: str, lists: Sequence[tuple[str, list[str]]]
) -> list[RenderableType]:
    """`before` is the study's gain, if it had one."""
    gain = show_speedup(result.speedup)
    title = {
        Verdict.FASTER: f"The gain holds: {gain}, over {result.rounds} paired rounds.",
        Verdict.NO_GAIN: "The gain is gone." if before else "There is nothing to verify.",
        Verdict.UNCONFIRMED: f"Unconfirmed: the gain is now {gain}.",
    }[result.verdict]
    earlier = f"The study measured {show_speedup(before)}." if before else ""
    sentences = " ".join(filter(None, [result.note, earlier, f"Timed on {timed_on}."]))
    parts: list[RenderableType] = ["", Text(title, _STYLES[result.verdict]), Text(sentences)]
    parts += ["", _times(result)]
    for heading, items in lists:
        parts += ["", Text(heading, "bold"), *map(_indented, items)]
    return parts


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
            words.changes_of(study, trial) or "none",
            f"{outcome.status}{noisy}" + (f": {outcome.reason}" if outcome.reason else ""),
        )
    return listed


def _verdict(result: Result) -> Iterator[Text]:
    rounds = f", over {result.rounds} paired rounds" if result.verdict is Verdict.FASTER else ""
    yield Text.assemble((words.headline(result), _STYLES[result.verdict]), f"{rounds}.")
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
    for row in words.change_rows(study, result):
        changes.add_row(row.name, row.before, row.after, row.share, row.where)
    return changes


def _indented(text: str) -> Padding:
    return Padding(Text(text), (0, 0, 0, 2), expand=False)
