"""How many points and fixed rows a step takes, and which: more as the fit sharpens, and most where it is worst."""

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pontryagin.control.terms import Terms, mean_squares
from pontryagin.training.collocation import FIRST_COUNT, Survey

_EVEN_SHARE = 0.1  # Every point's chance starts from this, and one with the mean residual adds 1.
_LEVERAGE, _FASTEST_GROWTH = 0.45, 1.3  # Points grow until a step could fit only this share of them exactly.
_GROWTH = 1.1  # After a step that fitted its own points and did harm at others
_STRAYING, _BENDING = 2.0, 10.0  # The loss on fresh points, as a multiple of what the last step promised
_MEMORY = 0.7
_NEARLY_ALL = 0.7  # A step that would take this share of a fixed term takes all of it.
_WIDENING = 4


def _likely(terms: Terms, weights: Mapping[str, float], size: int, count: int, device: torch.device) -> Tensor:
    """So many of the terms' first `size` rows, those with a large residual being likelier."""
    energy = torch.zeros(size, dtype=torch.float64, device=device)
    for name, term in terms.items():
        energy += weights.get(name, 0.0) * term[:size].square().mean(1)
    length = energy.sqrt()
    return torch.multinomial((length / length.mean()).nan_to_num() + _EVEN_SHARE, count)


def pick(survey: Survey, weights: Mapping[str, float], count: int, equations: Collection[str]) -> Survey:
    """The part of a survey at so many of its points."""
    if (pool := survey.points) is None:
        return survey
    pointwise = {name: term for name, term in survey.terms.items() if name in equations and len(term) == len(pool)}
    chosen = _likely(pointwise, dict.fromkeys(pointwise, 1.0) | dict(weights), len(pool), count, pool.device)
    terms = survey.terms | {name: term[chosen] for name, term in pointwise.items()}
    return Survey(pool[chosen], terms, mean_squares(terms), survey.rows)


def pick_rows(
    survey: Survey, weights: Mapping[str, float], counts: Mapping[int, int], lengths: Mapping[str, int]
) -> Survey:
    """The part of a survey at so many rows of the fixed terms of each length. Only terms in `weights` sway the pick."""
    terms, rows, device = dict(survey.terms), {}, next(iter(survey.terms.values())).device
    for length, count in counts.items():
        pool = survey.rows[length] if length in survey.rows else torch.arange(length, device=device)
        own = {name: term for name, term in terms.items() if lengths.get(name) == length and len(term) >= len(pool)}
        chosen = _likely(own, weights, len(pool), min(count, len(pool)), device)
        terms |= {name: term[chosen] for name, term in own.items()}
        rows[length] = pool[chosen]
    return Survey(survey.points, terms, mean_squares(terms) if rows else survey.mean_squares, rows)


@dataclass
class PointCount:
    """Grows with the freedom of the fit, and while the fit bends between its points."""

    count: int = FIRST_COUNT
    promised: float = 0.0  # The loss that the last step expected to leave
    overfit: float = 0.0  # A running mean of the logarithm of the loss found over that
    rows: dict[int, int] = field(default_factory=dict)  # For each length of fixed term that is not taken whole

    @property
    def bending(self) -> bool:
        return self.overfit > math.log(_BENDING)

    def observe(self, loss: float, promised_fall: float) -> None:
        """Takes a step's loss on its fresh points, and the share of it that the step expected to remove."""
        if loss > 0 and self.promised > 0:
            self.overfit = _MEMORY * self.overfit + (1 - _MEMORY) * math.log(loss / self.promised)
        self.promised = loss * max(1 - promised_fall, sys.float_info.epsilon)

    def _growth(self, leverage: float, did_harm: bool) -> float:
        growth = _GROWTH if did_harm and self.overfit > math.log(_STRAYING) else 1
        return max(growth, min(_FASTEST_GROWTH, leverage / _LEVERAGE))

    def adapt(self, leverage: float, did_harm: bool, most: int) -> None:
        self.count = min(most, math.ceil(self.count * self._growth(leverage, did_harm)))

    def adapt_rows(self, leverages: Mapping[int, float], did_harm: bool, most: int) -> None:
        self._set_rows({n: min(most, count * self._growth(leverages[n], did_harm)) for n, count in self.rows.items()})

    def widen_rows(self, most: int) -> None:
        """After a stall. Terms end whole, so that what converges is the least squares of all their rows."""
        self._set_rows({n: min(most, _WIDENING * count) for n, count in self.rows.items() if count < most})

    def _set_rows(self, counts: Mapping[int, float]) -> None:
        self.rows = {length: math.ceil(count) for length, count in counts.items() if count < _NEARLY_ALL * length}
