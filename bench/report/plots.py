"""Small plots, as SVG."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = ["#3b82f6", "#d97706", "#059669", "#a855f7", "#ef4444", "#64748b"]
_GREY = "#8b95a5"
_INK = "#010203"  # stands for the colour of the page's text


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
        bars = axes.barh(
            list(self.bars), medians, xerr=reach, color=colours, height=0.6, ecolor=_INK
        )
        axes.bar_label(bars, [f"{median:,.0f}" for median in medians], padding=4)
        axes.margins(x=0.22)
        axes.invert_yaxis()


def as_svg(plot: Lines | Bars) -> str:
    """It is as wide as a phone, and its text and lines take the page's colour."""
    # Imported here, as it takes longer than many a run.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    inked = ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color")
    style: Any = {"text.parse_math": False, "font.size": 10, "svg.fonttype": "none"}
    with rc_context(style | dict.fromkeys(inked, _INK)):
        figure = Figure((3.4, 2.3), layout="constrained")
        axes = figure.add_subplot()
        axes.set_xlabel(plot.x_label)
        axes.spines[["top", "right"]].set_visible(False)
        plot.draw(axes)
        svg = io.StringIO()
        metadata = {"Date": None, "Creator": None}
        figure.savefig(svg, format="svg", transparent=True, metadata=metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2].replace(_INK, "currentColor")
