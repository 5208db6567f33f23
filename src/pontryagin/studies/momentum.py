"""Plain descent, momentum and Nesterov's look-ahead, in a narrow valley and on a small network."""

from collections.abc import Callable

import torch
from torch import nn

from pontryagin.comparison.contest import Contest
from pontryagin.models.residual import resnet_mlp
from pontryagin.optim.gradient_msa import GradientMSA
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import enter, race_panels
from pontryagin.studies.sine_problem import sine_data
from pontryagin.training.methods import Method


def _ascent(momentum: float, nesterov: bool) -> Callable[[nn.Module, float, float], GradientMSA]:
    return lambda model, lr, _: GradientMSA(model, lr, momentum=momentum, nesterov=nesterov)


def run(settings: Settings) -> Outcome:
    kinds = {"plain": _ascent(0, False), "momentum": _ascent(0.9, False), "nesterov": _ascent(0.9, True)}
    methods = {name: Method(build, 0.03) for name, build in kinds.items()}
    valley = torch.tensor([[1.0, 0], [0, 0.03]]), torch.tensor([[2.0], [0.06]])  # Curvatures 1 and 0.0009
    contests = {
        "a narrow valley": Contest(lambda: nn.Linear(2, 1, bias=False), valley, "mse", valley),
        "a small network": Contest(
            lambda: resnet_mlp(1, 1, 16, 2), sine_data(0, 128), "mse", sine_data(1), sine_data(2)
        ),
    }
    steps, outcome = (
        settings.length(400, 30),
        Outcome("Polyak 1964; Nesterov 1983; Sutskever et al., ICML 2013", [], []),
    )
    for place, contest in contests.items():
        contest.methods, contest.schedule = contest.methods | methods, "constant"
        runners = {name: enter(contest, name, steps, settings, tuned=True) for name in (*methods, "adagrad", "adam")}
        runners["fast-emsa"] = enter(contest, "fast-emsa", steps, settings, tuned=False)
        outcome.findings.append(
            Finding(
                f"Momentum and Nesterov's look-ahead get further than plain descent in {place}.",
                f"Loss after {steps} iterations: {'; '.join(str(runners[name]) for name in methods)}.",
                max(runners["momentum"].test, runners["nesterov"].test) < runners["plain"].test,
            )
        )
        outcome.panels += race_panels(place.capitalize(), runners)
        outcome.figures[place] = {name: runner.figures() for name, runner in runners.items()}
    return outcome
