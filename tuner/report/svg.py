"""A chart as SVG whose colours and font are the page's own."""

import html
import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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
MARKS: dict[str, dict[str, Any]] = {
    "trial": {"marker": "o", "color": BLUE, "markersize": 6, "markerfacecolor": "none"},
    "refused": {"marker": "x", "color": ORANGE, "markersize": 7, "markeredgewidth": 1.8},
    "yours": {"marker": "s", "color": INK, "markersize": 8, "zorder": 3},
    "winner": {"marker": "*", "color": GREEN, "markersize": 15, "zorder": 4},
}


def svg(
    title: str, height: float, draw: Callable[[Axes], None], tooltip: Callable[[int], str]
) -> str:
    """A mark whose gid is `trial-N` gets the tooltip of that number."""

    def titled(match: re.Match[str]) -> str:
        return f"<g><title>{html.escape(tooltip(int(match[1])))}</title>"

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
    body = re.sub(r'<g id="trial-(\d+)">', titled, body)
    body = re.sub(r'<g id="[^"]*"', "<g", body)  # every chart has the same ones
    return f'<svg {box} role="img" aria-label="{title}">{body}'
