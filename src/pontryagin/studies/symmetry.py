"""Hidden units that start equal, with and without a little noise."""

from statistics import median

import torch
from torch import nn

from pontryagin.optim.gradient_msa import GradientMSA
from pontryagin.report.panels import Panel
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.sine_problem import sine_data


def _descend(noise: float, steps: int, seed: int) -> tuple[list[float], list[float]]:
    """The spread of the hidden units' weights, and the loss, at each step."""
    torch.manual_seed(seed)
    hidden, (x, y) = nn.Linear(1, 8), sine_data(seed, 256)
    model = nn.Sequential(hidden, nn.Tanh(), nn.Linear(8, 1)).double()
    for parameter in model.parameters():
        parameter.data = 0.1 + noise * torch.randn_like(parameter)
    optimizer, spreads, losses = GradientMSA(model, 0.03, momentum=0.9), [], []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x.double()), y.double())).backward()
        optimizer.step()
        spreads.append(hidden.weight.std().item())
        losses.append(loss.item())
    return spreads, losses


def run(settings: Settings) -> Outcome:
    steps, starts = settings.length(2000, 100), {"equal start": 0.0, "noise of 0.01": 0.01}
    runs = {name: [_descend(noise, steps, seed) for seed in settings.seed_range] for name, noise in starts.items()}
    (equal, stuck), (apart, freed) = (
        [median(run[part][-1] for run in same) for part in (0, 1)] for same in runs.values()
    )
    findings = [
        Finding(
            "Hidden units that start equal stay equal under gradient descent.",
            f"After {steps} steps their weights differ by {equal:.1g}, and the loss is {stuck:.2g}.",
            equal < 1e-6,
        ),
        Finding(
            "A small random start separates them.",
            f"They differ by {apart:.2g}, and the loss is {freed:.2g}.",
            apart > 0.1 and freed < stuck,
        ),
    ]
    panels = [
        Panel(
            title,
            "iterations",
            "",
            {name: (list(range(steps)), same[0][part]) for name, same in runs.items()},
            log_y=bool(part),
        )
        for part, title in enumerate(("Spread of the hidden weights", "Loss"))
    ]
    return Outcome(
        "Rumelhart, Hinton and Williams, Learning Internal Representations by Error Propagation, 1986", findings, panels
    )
