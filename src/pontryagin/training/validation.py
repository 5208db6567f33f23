"""The score of a model on data that it is not trained on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.kernels import differentiable_kernels
from pontryagin.control.losses import Loss
from pontryagin.control.replay import evaluating
from pontryagin.control.tensors import placer
from pontryagin.training.batches import as_batches
from pontryagin.training.inputs import caller, count_rows


class Evaluator:
    """Runs functions of a model without autograd, which saves memory, unless they prove to differentiate."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._differentiates = model, False

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._differentiates:
            try:
                with torch.no_grad():
                    return function(*arguments)
            except RuntimeError as error:
                if "grad" not in str(error):
                    raise
            self._differentiates = True
        with torch.enable_grad(), differentiable_kernels(self._model):
            return function(*arguments)


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def scorer(model: nn.Module, val: Any, measure: Loss, batch_size: int | None) -> Callable[[], float] | None:
    """Gives `val(model)`, or the mean of `measure(output, target)` over all rows of `val`, in evaluation mode."""
    if val is None:
        return None
    batches = None if callable(val) else as_batches(val, batch_size, seed=0)
    place, call, evaluate = placer(model), caller(model), Evaluator(model)

    def measured(x: Any, y: Any) -> float:
        return _number(measure(call(x), y))

    def score() -> float:
        with evaluating(model):
            if batches is None:
                return _number(val(model))
            scores = [(evaluate(measured, x, y), count_rows(y)) for x, y in map(place, batches.once())]
        if not (rows := sum(count for _, count in scores)):
            raise ValueError("The validation data gave no batches.")
        return sum(value * count for value, count in scores) / rows

    return score
