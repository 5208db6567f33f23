"""What all figures share."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def panels(count: int, columns: int = 3, size: tuple[float, float] = (4.2, 3.2)) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def literal(text: str) -> str:
    """Users' names are not formulas, whatever dollar signs they hold."""
    return text.replace("$", r"\$")


def spans_decades(values: Sequence[Any]) -> bool:
    """Whether a logarithmic axis suits these values."""
    present = [value for value in values if value is not None and abs(value) < float("inf")]
    positive = [value for value in present if value > 0]
    return 2 * len(positive) > len(present) and min(present) >= 0 and max(positive) > 20 * min(positive)
