"""The perceptron's mistakes beside their bound, and XOR."""

import torch
from torch import nn

from pontryagin.models.perceptron import Perceptron
from pontryagin.report.panels import Panel
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.training.fit import fit


def _separable(gap: float, seed: int) -> Perceptron:
    x = 2 * torch.rand(400, 5, generator=torch.Generator().manual_seed(seed)) - 1
    side = x.sum(1) / 5**0.5 + 0.2
    return Perceptron().fit(x[side.abs() > gap], side[side.abs() > gap] > 0)


def run(settings: Settings) -> Outcome:
    fitted = [_separable(gap, seed) for gap in (0.4, 0.2, 0.1, 0.05, 0.02) for seed in settings.seed_range]
    bounds, mistakes = (
        sorted(p.mistake_bound for p in fitted),
        [p.mistakes for p in sorted(fitted, key=lambda p: p.mistake_bound)],
    )
    x, y = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]]), torch.tensor([0, 1, 1, 0])
    plane, right, curves = Perceptron().fit(x, y), [], {}
    for seed in settings.seed_range:
        torch.manual_seed(seed)
        hidden = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        history = fit(hidden, (x, y), "binary_cross_entropy", steps=settings.length(400, 200), progress=False).history
        right.append(int(((hidden(x)[:, 0] > 0) == y).sum()))
        curves[f"seed {seed}"] = history["step"], history["loss"]
    findings = [
        Finding(
            "On separable data the perceptron converges within (R/γ)² mistakes.",
            f"On {len(fitted)} sets it made at most {max(p.mistakes / p.mistake_bound for p in fitted):.0%} of that.",
            all(p.converged and p.mistakes <= p.mistake_bound for p in fitted),
        ),
        Finding(
            "XOR needs a hidden layer.",
            f"The perceptron stops as '{plane.stop_reason}'. A hidden layer gets at least {min(right)} of 4 right.",
            not plane.converged and min(right) == 4,
        ),
    ]
    panels = [
        Panel(
            "Separable data", "(R/γ)²", "", {"mistakes": (bounds, mistakes), "bound": (bounds, bounds)}, "points", True
        ),
        Panel("XOR with a hidden layer", "iterations", "loss", dict(curves)),
    ]
    return Outcome("Rosenblatt 1958; Novikoff 1962; Minsky and Papert 1969", findings, panels)
