"""The input gradient of untrained deep networks, along a line."""

from statistics import median

import torch
from torch import nn

from pontryagin.analysis.shattering import GradientCorrelation, gradient_correlation
from pontryagin.report.panels import Panel
from pontryagin.studies.digits_problem import deep_network
from pontryagin.studies.outcome import Finding, Outcome, Settings


def _along_the_line(depth: int, skip: bool, seed: int) -> GradientCorrelation:
    torch.manual_seed(seed)
    model = deep_network(depth, skip, inputs=1, outputs=1, width=200, step=0.1)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.momentum = 1.0  # As in the paper, each unit is centred and scaled over the line itself.
    nn.init.normal_(model[1].branch[0].bias)  # type: ignore[index, union-attr]  # Spreads the first kinks out
    with torch.no_grad():
        model(torch.linspace(-2, 2, 256)[:, None])
    return gradient_correlation(model, torch.tensor([-2.0]), torch.tensor([2.0]))


def run(settings: Settings) -> Outcome:
    depth, panels, curves = 8 if settings.quick else 50, [], {}
    for kind, skip in (("plain", False), ("residual", True)):
        seen = [_along_the_line(depth, skip, seed) for seed in settings.seed_range]
        curves[kind] = list(seen[0].neighbours), [median(s.neighbours[d] for s in seen) for d in seen[0].neighbours]
        slope = seen[0].slopes[depth].tolist()
        panels.append(
            Panel(
                f"{kind.capitalize()}, depth {depth}",
                "point on the line",
                "slope",
                {"": (list(range(len(slope))), slope)},
                log_y=False,
            )
        )
    panels.append(Panel("Correlation of neighbours", "depth", "", dict(curves), log_y=False))
    plain, residual = curves["plain"][1], curves["residual"][1]
    findings = [
        Finding(
            "With depth, a plain network's gradient turns to white noise. (Neighbours correlate by under 0.2.)",
            f"Correlation {plain[0]:.2f} at depth 1, and {plain[-1]:.2f} at depth {depth}.",
            abs(plain[-1]) < 0.2 < plain[0],
        ),
        Finding(
            "A residual network's keeps its structure. (Over 0.5.)",
            f"{residual[-1]:.2f} at depth {depth}.",
            residual[-1] > 0.5,
        ),
    ]
    return Outcome("Balduzzi et al., The Shattered Gradients Problem, ICML 2017", findings, panels)
