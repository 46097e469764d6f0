"""The convergence plot: median regret against clock time."""

import math
from statistics import median

import numpy as np

from benchmarks.search.race import NEAR, RUNNERS, TRIALS, Course

LINES = ("-", "--")


def plot(courses: dict[tuple[str, str], list[Course]], path: str) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for name, _ in courses))
    rows = math.ceil(len(names) / 2)
    figure = Figure(figsize=(9, 2.6 * rows + 0.4), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 2, place, title=name, xlabel="minutes", ylabel="regret, %")
        end = median(course.steps[:TRIALS][-1][0] for course in courses[name, "plain TPE"])
        clock = np.linspace(0, end, 300)
        for runner, line in zip(RUNNERS, LINES, strict=True):
            regret = [100 * median(c.regret_at(t) for c in courses[name, runner]) for t in clock]
            axes.plot(clock / 60, regret, line, label=runner)
        axes.axhline(100 * NEAR, color="grey", linewidth=0.5)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=110)
