"""L-BFGS on many independent problems at once, each with its own history and line search."""

from collections.abc import Callable

import torch
from torch import Tensor

_ARMIJO = 1e-4
_FIRST_SEARCH = 16


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def _direction(slope: Tensor, history: list[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion. A pair's weight is zero for the problems that did not accept it."""
    shares = []
    for move, change, weight in reversed(history):
        shares.append(weight * _dot(move, slope))
        slope = torch.addcmul(slope, shares[-1], change, value=-1)
    slope = slope * scale
    for (move, change, weight), share in zip(history, reversed(shares), strict=True):
        slope = torch.addcmul(slope, share - weight * _dot(change, slope), move)
    return slope


def maximise_lbfgs(
    evaluate: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    iterations: int = 10,
    first_scale: float = 1.0,
    at_start: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Climb from `start`, (problems, size). `evaluate` gives each problem's value and slope.

    Every evaluation serves all problems: one that failed its line search backtracks while the others go on. Each
    makes `iterations` trials, counted from the first that it accepts, so its result does not depend on its company.
    The first trial is `first_scale` times the slope, and no longer than 1. `at_start` gives the value and slope there.
    """
    limits = torch.finfo(start.dtype)
    point, (value, slope) = start, at_start or evaluate(start)
    value = value[:, None]
    scale = slope.norm(dim=1, keepdim=True).reciprocal().clamp_max(first_scale)
    length, trials = torch.ones_like(value), torch.zeros_like(value)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    for evaluation in range(iterations + _FIRST_SEARCH):
        move = _direction(slope, history, scale) * length
        promised = _dot(slope, move)
        active = (trials < iterations) & (promised > limits.eps * value.abs() + limits.tiny)
        active &= (trials > 0) | (evaluation < _FIRST_SEARCH)
        if not active.any():
            break
        move = torch.where(active, move, 0)
        new_value, new_slope = evaluate(point + move)
        rise, change = new_value[:, None] - value, slope - new_slope
        curvature, change_size = _dot(move, change), _dot(change, change)
        accepted = active & (rise >= _ARMIJO * promised) & (rise + change_size).isfinite()
        concave = accepted & (curvature > limits.eps * promised)
        history.append((move, torch.where(concave, change, 0), torch.where(concave, 1 / curvature, 0)))
        scale = torch.where(concave, curvature / change_size, scale)
        # Go to the top of the fitted parabola after a failure, and further out where the function is not concave.
        shorter = (promised / (2 * (promised - rise))).nan_to_num(0).clamp(0.02, 0.5)
        length = torch.where(concave, 1, length * torch.where(accepted, 4, shorter))
        point = torch.where(accepted, point + move, point)
        value, slope = torch.where(accepted, new_value[:, None], value), torch.where(accepted, new_slope, slope)
        trials += accepted | (trials > 0)
    return point
