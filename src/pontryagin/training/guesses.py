"""A model beside two guesses that need no network, which tell a run that is stuck from one that is done."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.losses import Loss
from pontryagin.control.replay import evaluating
from pontryagin.control.tensors import Batch, placer
from pontryagin.training.inputs import caller, tensors_in
from pontryagin.training.validation import Evaluator

CLEARLY_BETTER = 0.8  # As a share of another loss
_FEWEST_ROWS, _MOST_ROWS = 64, 512  # On fewer, a guess can be right by chance.
_MOST_NUMBERS = 2**24  # In inputs and outputs together
_NEIGHBOURS = 5
_ROUNDS_FOR_THE_CONSTANT = 4
_LENGTHS = [2.0**power for power in range(-24, 25)]


@dataclass
class Guesses:
    """Losses on a random sample of the training rows, and what else that sample shows."""

    model: float
    constant: float  # The best output that is the same for every row
    simple: float  # Each row's output guessed from the other rows, by a linear fit or from its nearest neighbours
    ignores_input: bool
    input_size: float  # The largest root mean square of an input column that holds real numbers


def _sample(model: nn.Module, batches: Iterable[Batch]) -> tuple[list[Tensor], Tensor, Tensor]:
    """The parts of the input, the output and the target."""
    call, evaluate, taken, rows, numbers = caller(model), Evaluator(model), [], 0, 0
    for x, y in map(placer(model), batches):
        output = evaluate(call, x)
        taken.append([part.detach()[:_MOST_ROWS] for part in (*tensors_in(x), getattr(output, "logits", output), y)])
        rows, numbers = rows + len(y), numbers + sum(part.numel() for part in taken[-1])
        if rows >= _MOST_ROWS or numbers > _MOST_NUMBERS:
            break
    *inputs, output, y = (torch.cat(parts)[:_MOST_ROWS] for parts in zip(*taken, strict=True))
    return inputs, output, y


def _downhill(loss: Callable[[Tensor], Tensor], output: Tensor, shared: Callable[[Tensor], Tensor]) -> Tensor:
    """The best output along the costates, once `shared` has pooled them between rows."""
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(loss(point := output.clone().requires_grad_()), point)
    direction = shared(-gradient.reshape(len(output), -1)).reshape(output.shape)
    direction = direction / direction.abs().max().clamp_min(torch.finfo(output.dtype).tiny)

    def loss_at(length: float) -> float:
        try:
            return float(loss(output + length * direction).nan_to_num(math.inf, math.inf))
        except (RuntimeError, ValueError):  # Outside the loss's domain, as a probability above 1 is
            return math.inf

    return output + min([0.0, *_LENGTHS], key=loss_at) * direction


def _likenesses(inputs: list[Tensor], nonlinear: bool) -> list[Tensor]:
    """Matrices of how much each row says about each other row. None draws on the row itself, or on a copy of it."""
    x = torch.cat([part.reshape(len(part), -1).float() for part in inputs], 1)
    x = (x - x.mean(0)) / x.std(0).clamp_min(1e-12)
    products = x @ x.T
    squares = products.diagonal() + products.diagonal()[:, None]
    distances = squares - 2 * products
    same = distances <= 1e-6 * squares
    nearest = distances.masked_fill(same, math.inf).topk(_NEIGHBOURS, largest=False).indices
    near = [torch.zeros_like(products).scatter(1, nearest, 1.0)] if nonlinear else []
    return [likeness.masked_fill(same, 0) for likeness in (products, *near)]


def _compared(model: nn.Module, batches: Iterable[Batch], measure: Loss) -> Guesses | None:
    inputs, output, y = _sample(model, batches)
    if len(output) < _FEWEST_ROWS:
        return None
    output = output.to(torch.promote_types(output.dtype, torch.float32))

    def loss(guess: Tensor) -> Any:
        return measure(guess, y)

    def mean_row(rows: Tensor) -> Tensor:
        return rows.mean(0).expand_as(rows).contiguous()

    if loss(output) < CLEARLY_BETTER * loss(constant := mean_row(output)):
        return None
    for _ in range(_ROUNDS_FOR_THE_CONSTANT):
        constant = _downhill(loss, constant, mean_row)
    # One matrix of weights can do no more than a linear fit, so neighbours would set it an unfair mark.
    nonlinear = sum(parameter.ndim > 1 for parameter in model.parameters()) > 1
    simple = min(
        float(loss(_downhill(loss, constant, lambda rows, like=like: like.to(rows) @ (rows - mean_row(rows)))))  # type: ignore[misc]
        for like in _likenesses(inputs, nonlinear)
    )
    sizes = [float(x.float().square().mean(0).max().sqrt()) for x in inputs if x.is_floating_point() and x.numel()]
    ignores_input = bool((output - output[0]).abs().max() <= 1e-4 * output.abs().max())
    return Guesses(float(loss(output)), float(loss(constant)), simple, ignores_input, max(sizes, default=0.0))


def compare_with_guesses(model: nn.Module, batches: Iterable[Batch], loss: Loss) -> Guesses | None:
    """`batches` must hold rows drawn at random.

    None if the model has plainly learnt, if the rows are too few, or if the loss cannot score a guess.
    """
    try:
        with evaluating(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return _compared(model, batches, loss)
    except Exception:  # The model and the loss are the user's, and a finished run must not be lost to its diagnosis.
        return None
