"""The points at which an equation is imposed: fresh ones for each step, and more of them as the fit sharpens."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.precision import Widening
from pontryagin.control.tensors import as_tensor
from pontryagin.control.terms import Residuals, Terms, as_terms, check_same_names, mean_squares
from pontryagin.errors import InputError

FIRST_COUNT = 256
_POOL = 6  # Points are picked from so many times their number.
_EVEN_SHARE = 0.1  # Every point's chance starts from this, and one with the mean residual adds 1.
_GROWTH = 1.1
_OVERFIT = 10.0  # A loss on fresh points this many times what the last step promised calls for more points.
_MEMORY = 0.7


@dataclass
class Survey:
    """The residuals at a pool of fresh points."""

    points: Tensor | None
    terms: Terms
    mean_squares: dict[str, float]

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.mean_squares.values()))


@dataclass
class Collocation:
    """The user's two functions, called in float64. Without `points`, every draw is None."""

    residuals: Callable[..., Residuals]
    points: Callable[[int], Any] | None
    device: torch.device

    def draw(self, count: int) -> Tensor | None:
        if self.points is None:
            return None
        with Widening():
            drawn = self.points(count)
        if not hasattr(drawn, "shape") or tuple(drawn.shape[:1]) != (count,):
            found = f"shape {tuple(drawn.shape)}" if hasattr(drawn, "shape") else f"a {type(drawn).__name__}"
            raise InputError(f"points({count}) must give one tensor with {count} rows, and gave {found}.")
        drawn = as_tensor(drawn)
        return drawn.to(self.device, torch.float64 if drawn.is_floating_point() else drawn.dtype)

    def terms(self, points: Tensor | None) -> Terms:
        arguments = (
            () if points is None else (points.to(self.device, copy=True).requires_grad_(points.is_floating_point()),)
        )
        with Widening():
            residuals = self.residuals(*arguments)
        return as_terms(residuals)

    def survey(self, count: int) -> Survey:
        """In several draws of `count`, so that no graph is larger than a step's."""
        draws = [self.draw(count) for _ in range(_POOL if self.points else 1)]
        found = [{name: term.detach() for name, term in self.terms(points).items()} for points in draws]
        for other in found[1:]:
            check_same_names(found[0], other)
        terms = {name: torch.cat([part[name] for part in found]) for name in found[0]}
        return Survey(torch.cat(draws) if self.points else None, terms, mean_squares(terms))  # type: ignore[arg-type]


def pick(survey: Survey, weights: Mapping[str, float], count: int) -> Survey:
    """The part of a survey at so many of its points, those with a large residual being likelier."""
    if (pool := survey.points) is None:
        return survey
    pointwise = {name: term for name, term in survey.terms.items() if len(term) == len(pool)}
    energy = torch.zeros(len(pool), dtype=torch.float64, device=pool.device)
    for name, term in pointwise.items():
        energy += weights.get(name, 1.0) * term.square().mean(1)
    size = energy.sqrt()
    rows = torch.multinomial((size / size.mean()).nan_to_num() + _EVEN_SHARE, count)
    terms = survey.terms | {name: term[rows] for name, term in pointwise.items()}
    return Survey(pool[rows], terms, mean_squares(terms))


@dataclass
class PointCount:
    """Grows while steps promise far more than fresh points then show, which is a fit bending between its points."""

    count: int = FIRST_COUNT
    promised: float = 0.0  # The loss that the last step expected to leave
    overfit: float = 0.0  # A running mean of the logarithm of the loss found over that

    @property
    def bending(self) -> bool:
        return self.overfit > math.log(_OVERFIT)

    def observe(self, loss: float, promised_fall: float, most: int) -> None:
        """Takes a step's loss on its fresh points, and the share of it that the step expected to remove."""
        if loss > 0 and self.promised > 0:
            self.overfit = _MEMORY * self.overfit + (1 - _MEMORY) * math.log(loss / self.promised)
            if self.bending:
                self.count = min(most, math.ceil(self.count * _GROWTH))
        self.promised = loss * max(1 - promised_fall, sys.float_info.epsilon)
