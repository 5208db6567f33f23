"""What `solve` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from pontryagin.training.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TERM_COLUMN = "rms/"


@dataclass(repr=False)
class Solution(Run):
    """The record of a solve. The unknowns themselves were changed in place.

    Attributes:
        history: Columns with an entry for each step, the warm start being one: "step", "seconds", "method",
            "loss" (the sum of the terms' mean squares on fresh points), "rms/NAME" for each term, "points",
            "monitor", and the `diagnostics` of `CoupledEMSA`. An entry that was not measured is None.
        stop_reason: "converged", "tolerance", "max_seconds", "steps" or "interrupted".
        best_step: The step whose weights the model now has.
        residuals: Each term's root mean square with those weights, on points that neither trained nor chose them.
        coefficients: The value of each unknown coefficient.
        standard_errors: Theirs, if the solve converged; infinite for one that the residuals do not determine.
        noise: With them, the standard deviation found in each term.
    """

    residuals: dict[str, float] = field(default_factory=dict)
    coefficients: dict[str, Tensor] = field(default_factory=dict)
    standard_errors: dict[str, Tensor] = field(default_factory=dict)
    noise: dict[str, float] = field(default_factory=dict)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The residuals on fresh points against seconds, and what the solver chose. Saved if `path` is given."""
        from pontryagin.report.panels import Panel, draw

        history = self.history
        terms = {key.removeprefix(TERM_COLUMN): key for key in history if key.startswith(TERM_COLUMN)}
        lines = {"Residual": terms, "Monitor": {"": "monitor"}, "ρ": {"": "rho"}, "Points": {"": "points"}}
        figure = draw(
            [
                Panel(title, "seconds", "", {label: (history["seconds"], history[key]) for label, key in keys.items()})
                for title, keys in lines.items()
                if any(any(history.get(key, ())) for key in keys.values())
            ]
        )
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        residuals = ", ".join(f"{name!r}: {value:.2g}" for name, value in self.residuals.items())
        figures = f"steps={self.steps}, seconds={self.seconds:.3g}, stop_reason={self.stop_reason!r}"
        return f"Solution({figures}, residuals={{{residuals}}})"
