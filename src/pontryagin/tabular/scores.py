"""The loss and the held-out scores for a run's targets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pontryagin.control.losses import Loss
from pontryagin.data.problem import Problem
from pontryagin.data.targets import Target


def row_losses(targets: list[Target], output: Tensor, y: Tensor) -> Tensor:
    """Squared errors or cross-entropies: (..., outputs) and (..., targets) give (..., targets)."""
    if not any(target.classes for target in targets):
        return (output - y).square()
    y = y.expand(*output.shape[:-1], -1)
    parts = zip(targets, output.split([target.width for target in targets], -1), y.split(1, -1), strict=True)
    each = [
        -z.log_softmax(-1).gather(-1, v.long().clamp_min(0)) * (v >= 0) if t.classes else (z - v).square()
        for t, z, v in parts
    ]
    return torch.cat(each, -1)


def target_loss(targets: list[Target]) -> Loss:
    """Their mean. For numbers alone it is PyTorch's own function, which `fit` knows for a sum of squares."""
    if not any(target.classes for target in targets):
        return F.mse_loss

    def loss(output: Tensor, y: Tensor) -> Tensor:
        # A label that training never saw is negative, and has no score to be judged by.
        judged = (y >= 0) | y.new_tensor([not target.classes for target in targets], dtype=torch.bool)
        return row_losses(targets, output, y).sum() / judged.sum().clamp_min(1)

    return loss


def weighted_loss(targets: list[Target]) -> Loss:
    """After its targets, y has a column of weights for each network, whose outputs are (rows, networks, outputs)."""

    def loss(output: Tensor, y: Tensor) -> Tensor:
        y = y.flatten(1)  # `fit` gives it the output's shape if their sizes happen to agree.
        losses = row_losses(targets, output.view(len(y), -1, output.shape[-1]), y[:, None, : len(targets)])
        return (losses.mean(-1) * y[:, len(targets) :]).mean()

    return loss


@torch.no_grad()
def outputs_of(model: nn.Module, x: np.ndarray, call: Callable[[Tensor], Tensor] | None = None) -> np.ndarray:
    """Of the model, or of `call` on rows that have its device and precision."""
    like, rows = next(model.parameters()), 256 if x.ndim > 2 else 8192
    return torch.cat([(call or model)(part.to(like)).cpu() for part in torch.from_numpy(x).split(rows)]).numpy()


@dataclass
class Score:
    """Beside what always guessing the training rows' mean, or their commonest class, would score."""

    target: str
    metric: str
    value: float
    constant_guess: float

    def __str__(self) -> str:
        if self.metric == "accuracy":
            return f"{self.target}: accuracy {self.value:.2%} (constant guess {self.constant_guess:.2%})"
        return f"{self.target}: RMSE {self.value:.4g} (constant guess {self.constant_guess:.4g})"


def held_out_scores(problem: Problem, outputs: np.ndarray) -> list[Score]:
    scores: list[Score] = []
    if not len(outputs):
        return scores
    encoding = problem.encoding
    for target, guess, train, test in zip(
        encoding.targets, encoding.guesses(outputs), problem.train.y.T, problem.test.y.T, strict=True
    ):
        if target.classes:
            guesses = guess, np.bincount(train.astype(int)).argmax()
            scores.append(Score(target.name, "accuracy", *(float(np.mean(own == test)) for own in guesses)))
        else:
            errors = (float(np.sqrt(np.mean((own - test) ** 2))) for own in (guess, train.mean()))
            scores.append(Score(target.name, "rmse", *(target.scale * error for error in errors)))
    return scores
