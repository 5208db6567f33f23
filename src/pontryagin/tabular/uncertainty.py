"""How far off a predicted number may be.

A row's variance is noise · (1 − s + s · novelty) + a share of the members' disagreement. The noise may change with the
prediction. Novelty is the row's leverage among random features of the training rows, which grows in their gaps and
beyond them. The noise and s are fitted to errors on unseen rows, whose ratios to the deviation then give the intervals.
"""

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from pontryagin.errors import InputError
from pontryagin.tabular.part import minimise

_WAVES, _SLOPES = 96, 32
_FREQUENCY_POWERS = (-0.5, 0.5)  # Of 10, in radians over the typical distance from the centre
_RIDGE = 1e-4
_LEAST_NOVEL_SHARE = 0.02
_DISAGREEMENT = 0.2  # About the variance of the members' mean, over that of one
_ROUNDING = 1e-6  # What float32 inputs and weights add to an error
_TAIL_FREEDOM = 4  # Of Student's t, so that a few large errors do not decide the fit
_CHOICES = 3  # About how many numbers were fitted to the same errors: a penalty, the shares and the variance's shape
_MOST_RATIOS = 500
_ROWS_AT_ONCE = 8192


class Uncertainty(nn.Module):
    """Its buffers have a column for each of the run's numeric targets, in the network's units."""

    directions: Tensor
    phases: Tensor
    whitening: Tensor
    ends: Tensor
    coefficients: Tensor
    levels: Tensor
    ratios: Tensor

    def __init__(self, inputs: int, targets: int) -> None:
        super().__init__()
        size = _WAVES + _SLOPES
        shapes = {"directions": (inputs, size), "phases": (size,), "whitening": (size, size), "ends": (2, targets)}
        shapes |= {"coefficients": (4, targets), "levels": (_MOST_RATIOS, targets), "ratios": (_MOST_RATIOS, targets)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def _features(self, x: Tensor) -> Tensor:
        angles = x.flatten(1).double() @ self.directions.double() + self.phases
        return torch.cat([angles[:, :_WAVES].cos(), angles[:, _WAVES:]], 1)

    def novelty(self, x: Tensor) -> Tensor:
        """About 1 for a row like those of training."""
        parts = x.split(_ROWS_AT_ONCE)
        return torch.cat([(self._features(part) @ self.whitening.double()).square().sum(1) for part in parts])

    def adapt(self, x: Tensor, seed: int) -> Tensor:
        """Take `x` as the known rows, and return the novelty that each would have had it been left out."""
        x, generator = x.flatten(1).float(), torch.Generator().manual_seed(seed)
        frequencies = torch.logspace(*_FREQUENCY_POWERS, _WAVES)
        frequencies = torch.cat([frequencies, torch.ones(_SLOPES)]) / x.var(0, correction=0).sum().sqrt().clamp_min(
            1e-6
        )
        self.directions.copy_(torch.randn(self.directions.shape, generator=generator) * frequencies)
        self.phases.copy_(2 * math.pi * torch.rand(len(self.phases), generator=generator) - x.mean(0) @ self.directions)
        features = self._features(x)
        values, vectors = torch.linalg.eigh(features.T @ features)
        whitening = vectors / (values.clamp_min(0) + _RIDGE).sqrt()
        leverages = (features @ whitening).square().sum(1)
        left_out = leverages / (1 - leverages).clamp_min(1e-9)
        self.whitening.copy_(whitening / left_out.median().sqrt())
        return left_out / left_out.median()

    @staticmethod
    def _variance(coefficients: Tensor, ends: Tensor, predicted: Tensor, novelty: Tensor) -> Tensor:
        level, slope, bend, novel = coefficients
        place = 2 * (predicted.clamp(*ends) - ends[0]) / (ends[1] - ends[0]).clamp_min(1e-6) - 1
        share = _LEAST_NOVEL_SHARE + (1 - _LEAST_NOVEL_SHARE) * novel.sigmoid()
        return (level + slope * place + bend * place**2).exp() * (1 - share + share * novelty)

    def calibrate(
        self, column: int, predicted: Tensor, y: Tensor, weights: Tensor, novelty: Tensor, disagreement: Tensor
    ) -> None:
        """From one target's predictions for rows that they did not learn from."""
        squares, ends = (predicted - y).square() + _ROUNDING**2, predicted.quantile(predicted.new_tensor([0.01, 0.99]))

        def variance(coefficients: Tensor) -> Tensor:
            return self._variance(coefficients, ends, predicted, novelty) + _DISAGREEMENT * disagreement

        def objective(coefficients: Tensor) -> Tensor:
            own = variance(coefficients)
            surprise = own.log() + (_TAIL_FREEDOM + 1) * (squares / own / _TAIL_FREEDOM).log1p()
            return (weights @ surprise + coefficients[1:].square().sum() / 4) / len(y)

        coefficients = minimise(objective, predicted.new_tensor([float(squares.median().log()), 0, 0, -1]))
        ratios, order = (squares / variance(coefficients)).sqrt().sort()
        ratios = ratios * (1 + _CHOICES / len(y))  # Each choice flatters them by one part in n (Akaike 1970).
        # As in conformal prediction, the i-th of n ratios bounds a new one with probability i / (n + 1).
        levels = weights[order].cumsum(0) / weights.sum() * len(y) / (len(y) + 1)
        kept = torch.linspace(0, len(y) - 1, _MOST_RATIOS).round().long()
        self.ends[:, column], self.coefficients[:, column] = ends, coefficients
        self.levels[:, column], self.ratios[:, column] = levels[kept], ratios[kept]

    def _scales(self, x: np.ndarray, predicted: np.ndarray, disagreement: np.ndarray) -> np.ndarray:
        novelty = self.novelty(torch.from_numpy(x))[:, None]
        variance = self._variance(self.coefficients.double(), self.ends.double(), torch.from_numpy(predicted), novelty)
        return np.sqrt(variance.numpy() + _DISAGREEMENT * disagreement)

    def _ratio(self, level: float | None) -> np.ndarray:
        levels, ratios = self.levels.double().numpy(), self.ratios.double().numpy()
        if level is None:
            steps = np.diff(levels, axis=0, prepend=0)
            return np.sqrt((steps * ratios**2).sum(0) / levels[-1])
        if not 0 < level < 1:
            raise InputError(f"An interval's level lies between 0 and 1, such as 0.9, and {level} does not.")
        within = np.array([np.interp(level, [0, *ps], [0, *rs]) for ps, rs in zip(levels.T, ratios.T, strict=True)])
        normal = np.vectorize(lambda p: NormalDist().inv_cdf((1 + p) / 2))
        return within * np.maximum(1, normal(level) / normal(levels[-1]))  # Beyond the rows seen, a normal tail

    def margins(
        self, x: np.ndarray, predicted: np.ndarray, disagreement: np.ndarray, level: float | None
    ) -> np.ndarray:
        """(rows, targets): half the width of the interval at `level` or, without one, the standard deviation."""
        return self._ratio(level) * self._scales(x, predicted, disagreement)
