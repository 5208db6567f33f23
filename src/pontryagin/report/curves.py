"""Learning curves."""

from typing import Any

from pontryagin.report.panels import Panel

_PANELS = {
    "Loss": {"loss": "training", "val": "validation"},
    "Learning rate": {"lr": ""},
    "Damping ε": {"damping": ""},
    "ρ": {"rho": ""},
    "Gain in the Hamiltonian": {"gain": ""},
    "Feasibility errors": {"state_error": "state", "costate_error": "costate"},
    "Flip rate": {"flip_rate": ""},
    "Sparsity": {"sparsity": ""},
    "Steps not taken": {"rejected_steps": "rejected", "skipped_steps": "skipped"},
}


def history_panels(history: dict[str, list[Any]]) -> list[Panel]:
    """A panel for each thing that the history holds."""
    return [
        Panel(title, "step", "", series, log_y=False if title == "Learning rate" else None)  # type: ignore[arg-type]
        for title, lines in _PANELS.items()
        if (
            series := {
                label: (history["step"], history[key]) for key, label in lines.items() if any(history.get(key, ()))
            }
        )
    ]
