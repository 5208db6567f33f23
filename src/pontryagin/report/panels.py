"""Figures from plain records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class Panel:
    """`series` maps a label to its xs and ys. An axis is logarithmic if its values span decades, unless told."""

    title: str
    x_label: str
    y_label: str
    series: dict[str, tuple[Sequence[Any], Sequence[Any]]]
    style: Literal["lines", "points"] = "lines"
    log_x: bool = False
    log_y: bool | None = None
    levels: dict[str, float] = field(default_factory=dict)  # Horizontal lines to compare with


def _literal(text: str) -> str:
    """Users' names are not formulas, whatever dollar signs they hold."""
    return text.replace("$", r"\$")


def _spans_decades(values: list[Any]) -> bool:
    present = [value for value in values if value is not None and abs(value) < float("inf")]
    positive = [value for value in present if value > 0]
    return 2 * len(positive) > len(present) and min(present) >= 0 and max(positive) > 20 * min(positive)


def draw(panels: list[Panel], columns: int = 3) -> "Figure":
    # Imported here, so that commands which draw nothing start sooner.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = 2 if len(panels) == 4 else max(1, min(columns, len(panels)))
    rows = max(1, -(-len(panels) // columns))
    figure = Figure((4.4 * columns, 3.3 * rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        for label, (xs, ys) in panel.series.items():
            points = [(x, y) for x, y in zip(xs, ys, strict=True) if y is not None and abs(y) < 1e100]
            look: dict[str, Any] = {"linewidth": 1.3, "marker": "." if len(points) <= 45 else None}
            if panel.style == "points":
                look = {"linestyle": "", "marker": ".", "alpha": 0.5 if len(points) > 100 else 1, "rasterized": True}
            axes.plot([x for x, _ in points], [y for _, y in points], label=_literal(label), **look)
        for (label, level), dashes in zip(panel.levels.items(), ("--", ":", "-."), strict=False):
            axes.axhline(level, color="0.35", linestyle=dashes, linewidth=1, label=_literal(label))
        values = [y for _, ys in panel.series.values() for y in ys]
        log_y = _spans_decades(values) if panel.log_y is None else panel.log_y
        axes.set(title=_literal(panel.title), xlabel=_literal(panel.x_label), ylabel=_literal(panel.y_label))
        axes.set(xscale="log" if panel.log_x else "linear", yscale="log" if log_y else "linear")
        if not panel.log_x and all(isinstance(x, int) for xs, _ in panel.series.values() for x in xs):
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if any(panel.series) or panel.levels:
            axes.legend(frameon=False, fontsize="small")
    return figure
