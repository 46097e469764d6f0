"""The page's charts, as SVG whose colours and font are the page's own."""

import html
import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tuner.core.metrics import LATENCY, Metric
from tuner.core.outcome import Outcome, Trial
from tuner.core.units import show_seconds
from tuner.report.words import ChangeRow, changes_of
from tuner.study.result import Result
from tuner.study.study import Study

# Stand-ins, each of which becomes the CSS variable of its name.
_COLOURS = {
    name: f"#0000{number:02d}"
    for number, name in enumerate(("ink", "soft", "line", "card", "blue", "green", "orange"), 1)
}
INK, SOFT, LINE, CARD, BLUE, GREEN, ORANGE = _COLOURS.values()
_WIDTH_INCHES = 4.6  # a phone's width at a readable size; wide screens get two side by side
_STYLE: dict[str, Any] = {
    **{"svg.fonttype": "none", "text.parse_math": False, "font.size": 11.5},
    **{"text.color": INK, "axes.labelcolor": SOFT, "xtick.color": SOFT, "ytick.color": SOFT},
    **{"axes.edgecolor": LINE, "grid.color": LINE, "axes.axisbelow": True, "legend.frameon": False},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.spines.left": False},
    **{"ytick.major.size": 0, "xtick.major.size": 0, "axes.formatter.useoffset": False},
    **{"legend.fontsize": 11, "legend.handletextpad": 0.3, "legend.columnspacing": 1.0},
}
# Each kind of trial has a shape of its own, for readers who can't tell the colours apart.
_MARKS: dict[str, dict[str, Any]] = {
    "trial": {"marker": "o", "color": BLUE, "markersize": 6, "markerfacecolor": "none"},
    "refused": {"marker": "x", "color": ORANGE, "markersize": 7, "markeredgewidth": 1.8},
    "yours": {"marker": "s", "color": INK, "markersize": 8, "zorder": 3},
    "winner": {"marker": "*", "color": GREEN, "markersize": 15, "zorder": 4},
}


class Charts:
    """Each method gives an SVG element, or nothing where the study has no figures for it."""

    def __init__(self, study: Study, result: Result) -> None:
        self._study, self._result = study, result
        self._timed = [trial for trial in study.trials if trial.outcome.sample]

    def times(self) -> str:
        result = self._result
        rows = {"before": result.baseline, "after": result.winner}
        rows = rows if result.changes and result.speedup.low else {"now": result.baseline}
        longest = max(timed.seconds for timed in rows.values())

        def draw(axes: Axes) -> None:
            prompt = [timed.prompt_seconds for timed in rows.values()]
            answer = [timed.answer_seconds for timed in rows.values()]
            size, names = result.workload, list(rows)
            label = f"prompt, {size.prompt_tokens} tokens"
            first = axes.barh(names, prompt, 0.62, color=BLUE, edgecolor=BLUE, label=label)
            label = f"answer, {size.answer_tokens} tokens"
            second = axes.barh(
                names, answer, 0.62, prompt, color="none", edgecolor=BLUE, label=label
            )
            for bars, parts, colour in ((first, prompt, CARD), (second, answer, INK)):
                texts = [show_seconds(part) if part > longest / 5 else "" for part in parts]
                axes.bar_label(bars, texts, label_type="center", color=colour)
            totals = [show_seconds(timed.seconds) for timed in rows.values()]
            axes.bar_label(second, totals, padding=6, weight="bold")
            axes.set(xlim=(0, longest * 1.25), xticks=[])
            axes.spines["bottom"].set_visible(False)
            axes.invert_yaxis()

        return self._svg("Time of a call, by part", 0.7 + 0.6 * len(rows), draw)

    def worth(self, rows: Sequence[ChangeRow]) -> str:
        measured = [(row.name, row.worth) for row in rows if row.worth]

        def draw(axes: Axes) -> None:
            for place, (_, worth) in enumerate(measured):
                ends = [worth.low or worth.ratio, worth.high or worth.ratio]
                axes.plot(ends, [place] * 2, "|-", color=BLUE, linewidth=2, markersize=10)
                axes.plot(worth.ratio, place, "o", color=BLUE, markersize=8)
            axes.axvline(1, color=SOFT, linestyle="--", linewidth=1)
            axes.set_yticks(range(len(measured)), [name[-20:] for name, _ in measured])
            axes.set(ylim=(len(measured) - 0.4, -0.6), xlabel="gain over leaving it out")
            axes.xaxis.set_major_formatter("{x:g}×")
            axes.locator_params("x", nbins=5)
            axes.grid(axis="x")

        height = 0.8 + 0.45 * len(measured)
        return self._svg("What each change is worth", height, draw) if measured else ""

    def drift(self) -> str:
        evidence = self._study.evidence
        points = [(t, d.mean_kl) for t in self._timed if (d := evidence.drift(t.config))]
        if (
            points
            and evidence.reference == evidence.baseline
            and not evidence.drift(evidence.baseline)
        ):
            points.insert(0, (self._study.trials[0], 0.0))

        def draw(axes: Axes) -> None:
            self._scatter(axes, points, "drift from the reference (mean KL divergence)")
            largest = max(drift for _, drift in points)
            if (allowed := evidence.limits.max_drift) is not None:
                limit = allowed + (self._result.baseline.drift or 0)
                axes.axvline(limit, color=SOFT, linestyle="--", linewidth=1)
                where = {"xycoords": ("data", "axes fraction"), "textcoords": "offset points"}
                axes.annotate("limit", (limit, 0), (4, 6), color=SOFT, **where)  # type: ignore[arg-type]
                largest = max(largest, limit)
            axes.set_xscale("symlog", linthresh=0.001, linscale=0.5)
            axes.set_xlim(-0.0003, max(largest * 3, 0.002))
            axes.xaxis.set_major_formatter("{x:g}")

        return self._svg("Time against drift", 3.2, draw) if points else ""

    def memory(self) -> str:
        points = [(t, size / 1e9) for t in self._timed if (size := t.outcome.memory.model_bytes)]
        numbers = self._result.front

        def draw(axes: Axes) -> None:
            self._scatter(axes, points, "memory of the loaded model, GB", LATENCY)
            front = [(x, self._study.cost(t, LATENCY)) for t, x in points if t.number in numbers]
            if len(front) > 1:
                across, up = zip(*sorted(front), strict=True)
                axes.step(across, up, where="post", color=SOFT, linewidth=1.2, label="front")

        return self._svg("Time against memory", 3.2, draw) if points else ""

    def search(self) -> str:
        # From what each trial took, as the time of day includes pauses between runs.
        trials = self._study.trials
        spent = list(itertools.accumulate(_cost(trial.outcome) for trial in trials))
        unit, name = (1, "seconds") if spent[-1] < 300 else (60, "minutes")
        clock = [seconds / unit for seconds in spent]
        study = self._study
        allowed = [math.inf if study.ruling(t).is_refusal else study.cost(t) for t in trials]

        def draw(axes: Axes) -> None:
            points = list(zip(trials, clock, strict=True))
            timed = [point for point in points if point[0].outcome.sample]
            self._scatter(axes, timed, f"{name} spent loading and timing trials")
            best = [_height(cost, study.objective) for cost in itertools.accumulate(allowed, min)]
            axes.step(clock, best, where="post", color=SOFT, linewidth=1.2, label="best so far")
            if failed := [at for trial, at in points if not trial.outcome.sample]:
                top = [axes.get_ylim()[1]] * len(failed)
                axes.plot(failed, top, "^", ms=5, color=ORANGE, clip_on=False, label="not timed")
            axes.set_xlim(left=0)

        return self._svg("The search over time", 3.4, draw)

    def _scatter(
        self,
        axes: Axes,
        points: Sequence[tuple[Trial, float]],
        label: str,
        metric: Metric | None = None,
    ) -> None:
        named, metric = set(), metric or self._study.objective
        heights = [_height(self._study.cost(trial, metric), metric) for trial, _ in points]
        for (trial, x), y in zip(points, heights, strict=True):
            kind = self._kind(trial)
            name = None if kind in named else kind
            axes.plot(x, y, ls="", label=name, gid=f"trial-{trial.number}", **_MARKS[kind])
            named.add(kind)
        unit = metric.unit if metric.timed else "GB"
        axes.set(xlabel=label, ylabel=unit, ylim=(min(heights) * 0.85, max(heights) * 1.08))
        axes.locator_params(nbins=5)
        axes.margins(x=0.08)
        axes.grid(axis="y")

    def _kind(self, trial: Trial) -> str:
        if trial.number == self._result.baseline.trial:
            return "yours"
        if trial.number == self._result.winner.trial:
            return "winner"
        return "refused" if self._study.ruling(trial).is_refusal else "trial"

    def _svg(self, title: str, height: float, draw: Callable[[Axes], None]) -> str:
        text = io.StringIO()
        # The browser draws the letters, so those that matplotlib's own font lacks don't matter.
        with (
            matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": title}]),
            warnings.catch_warnings(action="ignore"),
        ):
            figure = Figure((_WIDTH_INCHES, height), layout="constrained")
            draw(axes := figure.subplots())
            if entries := len(axes.get_legend_handles_labels()[1]):
                figure.legend(loc="outside upper center", ncols=3 if entries > 4 else entries)
            figure.savefig(text, format="svg", transparent=True)
        box, body = re.findall(r'(viewBox="[^"]*").*?</defs>(.*)', text.getvalue(), re.DOTALL)[0]
        for name, colour in _COLOURS.items():
            body = body.replace(f": {colour}", f": var(--{name})")
        body = re.sub(r'<g id="trial-(\d+)">', self._tooltip, body)
        body = re.sub(r'<g id="[^"]*"', "<g", body)  # every chart has the same ones
        return f'<svg {box} role="img" aria-label="{title}">{body}'

    def _tooltip(self, match: re.Match[str]) -> str:
        trial = self._study.trial(int(match[1]))
        changes = changes_of(self._study, trial) or "your settings"
        return f"<g><title>{html.escape(f'Trial {trial.number}: {changes}')}</title>"


def _height(cost: float, metric: Metric) -> float:
    return math.nan if cost == math.inf else metric.flip(cost) / (1 if metric.timed else 1e9)


def _cost(outcome: Outcome) -> float:
    samples = [*outcome.retaken, *([outcome.sample] if outcome.sample else [])]
    waits = outcome.load_seconds, outcome.restart_seconds, outcome.gave_up_after
    timing = sum(t.total_seconds / s.clients for s in samples for t in s.timings)
    return timing + sum(wait or 0 for wait in waits)
