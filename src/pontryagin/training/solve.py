"""`solve`: drive residuals to zero, or to their least squares, with nothing to tune."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from pontryagin.control.precision import cast_in_place, float64_by_default, is_narrow
from pontryagin.control.tensors import widest_float
from pontryagin.control.terms import Residuals
from pontryagin.control.unknowns import Model, Unknowns
from pontryagin.errors import InputError
from pontryagin.optim.coupled_emsa import DEFAULT_CORRECTIONS, DEFAULT_MEMORY, CoupledEMSA
from pontryagin.training.collocation import Collocation
from pontryagin.training.progress import progress_bar
from pontryagin.training.schedule import Budget
from pontryagin.training.solution import Solution
from pontryagin.training.solver import Solver

DEFAULT_SECONDS = 30.0


def solve(
    model: Model,
    residuals: Callable[..., Residuals],
    *,
    points: Callable[[int], Any] | None = None,
    max_seconds: float | None = None,
    steps: int | None = None,
    tolerance: float | None = None,
    weights: Mapping[str, float] | None = None,
    monitor: Callable[[], float] | None = None,
    max_memory: float = DEFAULT_MEMORY,
    corrections: int = DEFAULT_CORRECTIONS,
    checkpoint: str | Path | None = None,
    checkpoint_seconds: float = 5.0,
    progress: bool | str = True,
) -> Solution:
    """Minimise a sum of squares in place, and leave the best weights in the model, after Ctrl-C too.

    The work is in float64. A narrower model is converted and stays so, because rounding it back would lose the digits.

    Args:
        model: The unknowns: a module, a parameter, or a list or dict of them.
        residuals: Gives a tensor, or a dict of named terms, by any autograd code. It takes the points, which require a
            gradient, or no argument if there is no `points`.
        points: From a number n to a tensor of n random points of the domain. Each step has fresh ones.
        max_seconds, steps: The budget: whichever runs out first. 30 seconds if neither is given.
        tolerance: Stop once every term's root mean square on fresh points is this low.
        weights: Minimise Σ weight · mean(term²) as it stands. By default the terms are balanced.
        monitor: Gives a number for the history after each step, such as a true error. It steers nothing, and its time
            is not counted.
        max_memory: Bytes for the Jacobian and the solve. Past it, steps sample the rows, or FastEMSA takes over.
        corrections: As for `CoupledEMSA`.
        checkpoint: A file to save to, and to carry on from if it exists. The budget counts from the first start, and
            may be raised.
        checkpoint_seconds: The time between saves.
        progress: Whether to show a bar, or the label to show it with.
    """
    for name, value in {"max_seconds": max_seconds, "steps": steps, "tolerance": tolerance}.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}.")
    if not callable(residuals):
        raise TypeError("residuals must be a function that computes them from the model: lambda: model(x) - y.")
    if points is not None and not callable(points):
        raise TypeError("points must be a function that draws n of them. Use fixed points inside residuals() instead.")
    if isinstance(model, Iterator):
        model = list(model)
    label = progress if isinstance(progress, str) else "solve"
    with _in_float64(Unknowns(model)), torch.enable_grad(), progress_bar(label if progress else None) as show:
        optimizer = CoupledEMSA(model, weights=weights, corrections=corrections, max_memory=max_memory)
        return Solver(
            optimizer,
            Collocation(residuals, points, optimizer.unknowns.device),
            Budget(steps, max_seconds if max_seconds or steps else DEFAULT_SECONDS),
            tolerance,
            monitor,
            None if checkpoint is None else Path(checkpoint),
            checkpoint_seconds,
            show,
        ).solve()


@contextmanager
def _in_float64(unknowns: Unknowns) -> Iterator[None]:
    """Converts the model. If the solve is refused before anything has moved, the model is left as it came."""
    if widest_float(unknowns.device) != torch.float64:
        raise InputError(f"solve works in float64, which {unknowns.device} lacks. Move the model to the CPU.")
    tensors = (*unknowns.parameters, *unknowns.networks.parameters(), *unknowns.networks.buffers())
    narrow = {tensor: tensor.dtype for tensor in tensors if is_narrow(tensor)}
    for tensor in narrow:
        cast_in_place(tensor, torch.float64)
    start = unknowns.vector()
    try:
        with float64_by_default():
            yield
    except Exception:
        if torch.equal(start, unknowns.vector()):
            for tensor, dtype in narrow.items():
                cast_in_place(tensor, dtype)
        raise
    if narrow:
        warnings.warn(
            "solve converted the model to float64, and left it so to keep its accuracy. Call it with x.double(); "
            "model.float() would round it to about 6 digits. Readings and other constants keep only the digits that "
            "they were made with, so it is best to start with torch.set_default_dtype(torch.float64).",
            stacklevel=4,
        )
