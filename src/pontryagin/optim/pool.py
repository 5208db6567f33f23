"""Several batches to one move, where moves are dear and a batch's gradient is mostly noise."""

import math
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.joining import together
from pontryagin.optim.closed_form import ClosedForm
from pontryagin.optim.rule import dense_gradient

_MOST_BATCHES = 8
_STEPS_TO_A_BATCH = 60  # Moves that earn one more: a young run is held back by curvature, not by noise.
_EAGERNESS = 0.7  # Below 1, since users count epochs as well as seconds
_LEAST_LIKENESS = 0.04
_AVERAGING = 0.3  # Of the squared likeness, in one sampling
_FIGURES = ("batches", "count", "shares", "likeness", "dearness")


def batches_for(likeness: float, dearness: float, steps: int) -> int:
    """With n batches' worth of noise, k of them take about (1 + n/k) moves at a cost of (k + dearness) each."""
    noise = max(0.0, 1 / max(likeness, _LEAST_LIKENESS) - 1)
    best = int(math.sqrt(_EAGERNESS * dearness * noise))
    return max(1, min(best, _MOST_BATCHES, 1 + steps // _STEPS_TO_A_BATCH))


class Pool:
    """The mean gradient of the batches since the last move. With one to a move, it holds one only to compare it."""

    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self.dearness = 0.0  # The cost of a move over that of a batch's passes
        self._forget()

    def _forget(self) -> None:
        self._means: dict[Tensor, Tensor] = {}
        self.batches, self.count = 1, 0  # That a move takes, and that have come
        self.shares = 0.0  # What those count for
        self.likeness = math.inf  # The cosine between two batches' whitened gradients, in root mean square

    @property
    def waiting(self) -> bool:
        """Whether the coming batch will only be added."""
        return self.count + 1 < self.batches

    def follow(self, parameters: list[Tensor]) -> None:
        """Those that have a gradient. While they keep changing nothing is pooled, or some might never move."""
        self._parameters = parameters
        if parameters and self._means and self._means.keys() != set(parameters):
            self._forget()
        self._means = {parameter: mean.to(parameter) for parameter, mean in self._means.items()}

    def gradient_of(self, parameter: Tensor) -> Tensor:
        return self._means[parameter] if parameter in self._means else torch.zeros_like(parameter)

    def bytes_for(self, parameter: Tensor) -> int:
        return self._means[parameter].nbytes if parameter in self._means else 0

    def add(self, share: float) -> bool:
        """Average in `.grad` if it is finite, and say whether it was."""
        gradients = [*map(dense_gradient, self._parameters)]
        # Norms are quick, but can overflow.
        if not (
            math.isfinite(together(torch._foreach_norm(gradients)).sum()) or all(g.isfinite().all() for g in gradients)
        ):
            return False
        self.count, self.shares = self.count + 1, self.shares + share
        torch._foreach_lerp_([*map(self._means.__getitem__, self._parameters)], gradients, share / self.shares)
        return True

    def spare_pruned(self) -> None:
        """An entry that is now 0 and has no gradient must rest, whatever it had in the earlier batches."""
        matrices = [parameter for parameter in self._parameters if parameter.ndim > 1 and parameter.numel()]
        if matrices and not together([matrix.abs().amin() for matrix in matrices]).all():
            for matrix in matrices:
                self._means[matrix].mul_(matrix.abs().add_(dense_gradient(matrix).abs()).sign_())

    def compare(self, stacks: list[ClosedForm]) -> None:
        """Measure how like `.grad` is to what is held."""
        if not (self._means and stacks):
            return
        cosines = [stack.cosines(self.gradient_of, dense_gradient) for stack in stacks]
        if math.isfinite(square := float(together(cosines).square().nanmean())):
            earlier = self.likeness**2 if math.isfinite(self.likeness) else square
            self.likeness = math.sqrt(earlier + _AVERAGING * (square - earlier))

    def empty(self) -> None:
        self.count, self.shares = 0, 0.0

    def restart(self, steps: int, sampled: bool, sampling_next: bool) -> None:
        """After a move."""
        self.empty()
        if sampled:
            self.batches = batches_for(self.likeness, self.dearness, steps)
        if self.batches == 1:
            could_pool = batches_for(0.0, self.dearness, steps + _STEPS_TO_A_BATCH // 2) > 1
            held = self._parameters if sampling_next and could_pool else []
            self._means = {parameter: dense_gradient(parameter).clone() for parameter in held}
        elif not self._means:
            self._means = {parameter: torch.zeros_like(parameter) for parameter in self._parameters}

    def saved(self, parameters: list[Tensor]) -> dict[str, Any]:
        """The means are a tuple, which `torch.distributed.checkpoint` stores whole, whatever it holds."""
        return {name: getattr(self, name) for name in _FIGURES} | {"means": tuple(map(self._means.get, parameters))}

    def restore(self, saved: dict[str, Any] | None, parameters: list[Tensor]) -> None:
        if saved is None:
            self._forget()
            self.dearness = 0.0
            return
        vars(self).update({name: saved[name] for name in _FIGURES})
        means = zip(parameters, saved["means"], strict=False)
        self._means = {parameter: mean.to(parameter.device) for parameter, mean in means if mean is not None}
