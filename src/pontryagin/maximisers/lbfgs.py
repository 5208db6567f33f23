"""L-BFGS on many independent problems at once, each with its own history and line search."""

from collections.abc import Callable

import torch
from torch import Tensor

_ARMIJO = 1e-4
_FIRST_SEARCH = 16
_FAILURES = 2  # One is usual, since the first trial's length is a guess.

Evaluation = tuple[Tensor, Callable[[], Tensor]]  # Each problem's value, and a function that gives its slope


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
    evaluate: Callable[[Tensor], Evaluation],
    start: Tensor,
    iterations: int = 10,
    first_scale: float = 1.0,
    at_start: Evaluation | None = None,
    negligible: float = 0.0,
) -> Tensor:
    """Climb from `start`, (problems, size), which is itself returned if no problem moved.

    Every evaluation serves all problems: one that failed its line search backtracks while the others go on. Each
    makes `iterations` trials, counted from the first that it accepts, so its result does not depend on its company.
    The first trial is `first_scale` times the slope, and no longer than 1. `at_start` is the evaluation there.
    A problem that has failed twice gives up once its rise so far and its next trial's promise come to less than
    `negligible`.
    """
    limits = torch.finfo(start.dtype)
    value, find_slope = at_start or evaluate(start)
    point, value, slope = start, value[:, None], find_slope()
    enough = value + negligible
    scale = slope.norm(dim=1, keepdim=True).reciprocal().clamp_max(first_scale)
    length, trials, failures = torch.ones_like(value), torch.zeros_like(value), torch.zeros_like(value)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    direction = _direction(slope, history, scale)
    for evaluation in range(iterations + _FIRST_SEARCH):
        move = direction * length
        promised = _dot(slope, move)
        active = (trials < iterations) & (promised > limits.eps * value.abs() + limits.tiny)
        if evaluation >= _FIRST_SEARCH:
            active &= trials > 0
        if negligible and evaluation >= _FAILURES:
            active &= (failures < _FAILURES) | (value + promised >= enough)
        if not active.any():
            break
        move = torch.where(active, move, 0)
        new_value, find_slope = evaluate(trial := point + move)
        rise = new_value[:, None] - value
        accepted = active & (rise >= _ARMIJO * promised) & rise.isfinite()
        last = trials >= iterations - 1
        moved, goes_on = torch.stack([accepted, accepted & ~last]).any(1).flatten().tolist()
        # After a failure, go to the top of the fitted parabola.
        next_length = length * (promised / (2 * (promised - rise))).nan_to_num(0).clamp(0.02, 0.5)
        if goes_on:  # The slope is most of an evaluation's cost, and a failed or last trial has no use for it.
            change = slope - (new_slope := find_slope())
            curvature, change_size = _dot(move, change), _dot(change, change)
            accepted &= last | change_size.isfinite()
            concave = accepted & (curvature > limits.eps * promised)
            history.append((move, torch.where(concave, change, 0), torch.where(concave, 1 / curvature, 0)))
            scale = torch.where(concave, curvature / change_size, scale)
            # Go further out where the function is not concave.
            next_length = torch.where(concave, 1, torch.where(accepted, 4 * length, next_length))
            slope = torch.where(accepted, new_slope, slope)
            direction = _direction(slope, history, scale)
        del find_slope  # It holds a graph.
        if moved:
            point, value = torch.where(accepted, trial, point), torch.where(accepted, new_value[:, None], value)
        length = next_length
        failures += ~accepted
        trials += accepted | (trials > 0)
    return point
