"""Learning curves."""

from typing import Any

from matplotlib.figure import Figure

from pontryagin.report.style import panels, spans_decades

_PANELS = {
    "Loss": {"loss": "training", "val": "validation"},
    "Learning rate": {"lr": ""},
    "Damping ε": {"damping": ""},
    "ρ": {"rho": ""},
    "Gain in the Hamiltonian": {"gain": ""},
    "Feasibility errors": {"state_error": "state", "costate_error": "costate"},
    "Steps not taken": {"rejected_steps": "rejected", "skipped_steps": "skipped"},
    "Flip rate": {"flip_rate": ""},
    "Sparsity": {"sparsity": ""},
}


def history_figure(history: dict[str, list[Any]]) -> Figure:
    """A panel for each thing that the history holds."""
    shown = {
        title: drawn
        for title, lines in _PANELS.items()
        if (drawn := {key: label for key, label in lines.items() if any(history.get(key, ()))})
    }
    figure, axes = panels(max(1, len(shown)))
    for panel, (title, lines) in zip(axes, shown.items(), strict=False):
        for key, label in lines.items():
            points = [(s, value) for s, value in zip(history["step"], history[key], strict=True) if value is not None]
            panel.plot(*zip(*points, strict=True), label=label, linewidth=1, marker="." if key == "val" else None)
        logarithmic = spans_decades([value for key in lines for value in history[key]]) and title != "Learning rate"
        panel.set(title=title, xlabel="step", yscale="log" if logarithmic else "linear")
        if any(lines.values()):
            panel.legend(frameon=False)
    return figure
