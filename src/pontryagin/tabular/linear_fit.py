"""Ridge and logistic regression, with each target's penalty chosen by cross-validation."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from pontryagin.models.networks import Architecture
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.part import Part, minimise
from pontryagin.tabular.scores import row_losses

_LINEAR = Architecture("mlp", 1, 0, "relu")
_ROWS_AN_INPUT = 100  # More would lower the error by under 1%, so they are used only while that is cheap.
_USUAL_OUTPUTS, _MOST_CELLS = 200_000, 30_000_000
_RATIO, _LEAST_PENALTY, _LEAST_CLASS_PENALTY = 4.0, 1e-7, 1e-3
# Where classes barely overlap, the few rows that a fold gets wrong decide the penalty, and luck favours none at all.
_USUAL_CLASS_PENALTY, _LEAN = 0.5, 0.5  # A unit normal prior on the weights, and how hard the choice leans towards it
_WORSE = 1.02  # A loss this far above its best ends the search.
_CLASS_CURVATURE = 0.1  # Typical of cross-entropy, where squared error has 1
_CLASS_BIAS_PENALTY = 0.01  # Keeps a class that a fold lacks from minus infinity


class _Rotated:
    """A sample of the rows along their principal axes, where one scaling makes each problem well conditioned."""

    def __init__(self, rows: Rows, networks: int) -> None:
        inputs, outputs = rows.x.shape[1], networks * sum(rows.widths)
        enough = max(_ROWS_AN_INPUT * inputs, _USUAL_OUTPUTS // outputs)
        self.rows = rows[rows.sample(min(enough, _MOST_CELLS // (inputs + outputs)))]
        self.centre = self.rows.x.double().mean(0)
        x = self.rows.x - self.centre
        self.axes = torch.linalg.eigh(x.T @ x)[1] if len(x) > x.shape[1] else torch.linalg.qr(x.T)[0]
        self.z = torch.cat([x @ self.axes, x.new_ones(len(x), 1)], 1)
        self.weights = self.rows.weights_for(networks).double()
        self.owners = torch.repeat_interleave(torch.tensor(rows.widths))  # The target of each output
        self.of_class = torch.tensor([bool(target.classes) for target in rows.targets])[self.owners]
        self.zeros = x.new_zeros(self.z.shape[1], networks, len(self.owners))

    def outputs(self, coefficients: Tensor) -> Tensor:
        return torch.tensordot(self.z, coefficients, 1)

    def solve(self, penalties: Tensor, start: Tensor) -> Tensor:
        """The coefficients (axes and bias, networks, outputs) for each target's penalty."""
        ridge = penalties[self.owners].repeat(self.z.shape[1], 1)
        ridge[-1] = _CLASS_BIAS_PENALTY * self.of_class
        curvature = self.z.square().sum(0)[:, None] * torch.where(self.of_class, _CLASS_CURVATURE, 1) + ridge
        units = (len(self.z) / curvature / 2).sqrt()[:, None]

        def objective(point: Tensor) -> Tensor:
            losses = row_losses(self.rows.targets, self.outputs(coefficients := point * units), self.rows.y[:, None])
            return ((losses.sum(-1) * self.weights).sum() + (ridge[:, None] * coefficients**2).sum()) / len(self.z)

        return minimise(objective, start / units, iterations=30) * units

    def unseen_losses(self, coefficients: Tensor) -> Tensor:
        outputs, folds = self.outputs(coefficients), self.rows.folds
        unseen = outputs[torch.arange(len(folds)), folds.clamp_max(outputs.shape[1] - 1)]
        return self.rows.losses(unseen.masked_fill(folds[:, None] >= outputs.shape[1], torch.nan))

    def networks(self, coefficients: Tensor) -> list[nn.Sequential]:
        networks = []
        for own in coefficients.unbind(1):
            networks.append(network := _LINEAR.build((len(self.centre),), own.shape[1]))
            weight = self.axes @ own[:-1]
            network[0].load_state_dict({"weight": weight.T, "bias": own[-1] - self.centre @ weight})
        return networks


@dataclass(kw_only=True)
class LinearFit(Part):
    prior = 2.5  # A network must beat it by more than luck would.

    penalties: Tensor

    @classmethod
    def fitted(cls, rows: Rows, folds: int) -> Self:
        problem, count = _Rotated(rows, folds), len(rows.targets)
        least = _LEAST_CLASS_PENALTY if problem.of_class.all() else _LEAST_PENALTY
        best, penalties = problem.z.new_full([count], torch.inf), problem.z.new_ones(count)
        of_class = torch.tensor([bool(target.classes) for target in rows.targets])
        coefficients = chosen = problem.zeros
        penalty = 10.0 * len(problem.z)
        while penalty > least:
            coefficients = problem.solve(torch.full_like(penalties, penalty), coefficients)
            boldness = _LEAN * min(0, math.log(penalty / _USUAL_CLASS_PENALTY)) ** 2 / len(problem.z)
            better = (losses := problem.unseen_losses(coefficients) + boldness * of_class) < best
            best, penalties = best.minimum(losses), penalties.masked_fill(better, penalty)
            chosen = torch.where(better[problem.owners], coefficients, chosen)
            penalty = 0 if (losses > _WORSE * best).all() else penalty / _RATIO
        networks = problem.networks(chosen)
        return cls("linear", [_LINEAR] * folds, networks, rows.out_of_fold(networks), penalties=penalties)

    def learn(self, rows: Rows) -> None:
        problem = _Rotated(rows, 1)
        self.architectures, self.networks = [_LINEAR], problem.networks(problem.solve(self.penalties, problem.zeros))
