"""Rows of small plots, as SVG."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = ["#2563eb", "#d97706", "#059669", "#9333ea", "#dc2626", "#64748b"]
_GREY = "#a8b1bf"


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    goal: float | None = None
    has_points: bool = False

    def draw(self, axes: "Axes") -> None:
        for number, (name, (xs, ys)) in enumerate(self.lines.items()):
            colour = _COLOURS[number % len(_COLOURS)]
            axes.plot(xs, ys, "o-" if self.has_points else "-", label=name, color=colour, ms=4)
        if self.goal is not None:
            axes.axhline(self.goal, color=_GREY, linestyle="--", label="goal")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        if len(self.lines) > 1 or self.goal is not None:
            axes.legend(frameon=False)


@dataclass(frozen=True)
class Bars:
    title: str
    x_label: str
    bars: dict[str, tuple[float, float, float]]  # the lowest, the median and the highest

    def draw(self, axes: "Axes") -> None:
        lows, medians, highs = zip(*self.bars.values(), strict=True)
        reach = [
            [abs(end - m) for end, m in zip(ends, medians, strict=True)] for ends in (lows, highs)
        ]
        colours = [_COLOURS[0], *[_GREY] * (len(medians) - 1)]
        bars = axes.barh(list(self.bars), medians, xerr=reach, color=colours, height=0.6)
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
        axes.margins(x=0.22)
        axes.invert_yaxis()


def as_svg(plots: Sequence[Lines | Bars], columns: int = 3) -> str:
    # Imported here, as it takes longer than many a run.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = min(columns, len(plots))
    rows = -(-len(plots) // columns)
    with rc_context({"text.parse_math": False, "font.size": 9, "svg.fonttype": "none"}):
        figure = Figure((4.2 * columns, 2.5 * rows), layout="constrained")
        for number, plot in enumerate(plots, 1):
            axes = figure.add_subplot(rows, columns, number)
            axes.set_title(plot.title, loc="left")
            axes.set_xlabel(plot.x_label)
            axes.spines[["top", "right"]].set_visible(False)
            plot.draw(axes)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "<svg" + svg.getvalue().partition("<svg")[2]
