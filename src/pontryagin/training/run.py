"""What `fit` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

History = dict[str, list[Any]]


@dataclass
class Run:
    """The record of a fit. The model itself was trained in place.

    Attributes:
        history: Columns with one entry for each step: "step", "seconds" (less validation), "loss", "lr", "val", and
            the optimizer's `diagnostics`. An entry that was not measured at a step is None.
        stop_reason: "steps", "epochs", "max_seconds", "target", "patience", "converged", "stalled", "diverged" or
            "interrupted".
        best_step: The step whose weights the model now has.
        best_val: Their validation score, if there was validation.
        explanation: For a run that stalled or diverged, what happened and its likely cause, in plain words.
    """

    history: History = field(default_factory=dict)
    stop_reason: str = ""
    best_step: int = 0
    best_val: float | None = None
    explanation: str = ""

    @property
    def steps(self) -> int:
        return len(self.history.get("step", ()))

    @property
    def seconds(self) -> float:
        return (self.history["seconds"][-1] or 0.0) if self.steps else 0.0

    def record(self, **values: Any) -> None:
        done = self.steps
        for name in values:
            if name not in self.history:
                self.history[name] = [None] * done
        for name, column in self.history.items():
            column.append(values.get(name))

    def plot(self, path: str | Path | None = None) -> "Figure":
        """The learning curves and the optimizer's diagnostics. Saved as well if `path` is given."""
        from pontryagin.report.curves import history_panels
        from pontryagin.report.panels import draw

        figure = draw(history_panels(self.history))
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        best = "" if self.best_val is None else f", best_val={self.best_val:.4g}"
        return f"Run(steps={self.steps}, seconds={self.seconds:.3g}, stop_reason={self.stop_reason!r}{best})"
