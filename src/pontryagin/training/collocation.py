"""The user's problem, at fresh points and at chosen rows of its fixed terms."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.precision import Widening
from pontryagin.control.replay import RandomState
from pontryagin.control.slicing import Slicing
from pontryagin.control.tensors import as_tensor
from pontryagin.control.terms import Residuals, Terms, as_terms, check_same_names, mean_squares
from pontryagin.errors import InputError

FIRST_COUNT = 128
LARGEST_DRAW = 512  # For a survey, unless a step itself takes more
_POOL = 4  # Points and rows are picked from so many times their number.
_SHORTEST_SLICED = 2048  # Slicing slows every operation, which a shorter term does not repay.
_ROUNDING = 1e-10

# Which rows to keep of the fixed terms of each length. Terms of one length tend to be at the same points.
Rows = dict[int, Tensor]


@dataclass
class Survey:
    """The residuals at a pool of fresh points. Fixed terms are whole, unless `rows` has their length."""

    points: Tensor | None
    terms: Terms
    mean_squares: dict[str, float]
    rows: Rows = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.mean_squares.values()))

    def to(self, device: torch.device) -> "Survey":
        """Points are picked by the generator of the device that they are on."""
        terms = {name: term.to(device) for name, term in self.terms.items()}
        rows = {length: kept.to(device) for length, kept in self.rows.items()}
        return Survey(None if self.points is None else self.points.to(device), terms, self.mean_squares, rows)


@dataclass
class Collocation:
    """The user's two functions, called in float64. Without `points`, every draw is None."""

    residuals: Callable[..., Residuals]
    points: Callable[[int], Any] | None
    device: torch.device
    lengths: dict[str, int] = field(default_factory=dict)  # Of the fixed terms that a step may take a part of
    sliced: set[int] = field(default_factory=set)  # The lengths whose other rows are not even computed
    _widening: bool = True  # It slows every operation, so it ends once a call has had no use for it.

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

    def draw_rows(self, counts: Mapping[int, int]) -> Rows:
        return {n: torch.randperm(n, device=self.device)[:count] for n, count in counts.items() if count < n}

    def terms(self, points: Tensor | None, rows: Rows | None = None) -> Terms:
        rows = rows or {}
        sliced = {n: kept for n, kept in rows.items() if n in self.sliced and (points is None or len(points) != n)}
        if not sliced or (terms := self._call_sliced(points, sliced)) is None:
            terms = self._call(points, nullcontext())
            self.sliced -= set(sliced)
        return self._cut(terms, rows)

    def batch(self, count: int) -> Terms:
        """At so many fresh points, and as many rows of each long term."""
        return self.terms(self.draw(count), self.draw_rows(dict.fromkeys(self.lengths.values(), count)))

    def try_slicing(self, points: Tensor | None, whole: Terms, random: RandomState) -> None:
        """Slices from now on, if that gives the values in `whole`, which were computed from that random state."""
        rows = self.draw_rows({n: FIRST_COUNT for n in self.lengths.values() if n >= _SHORTEST_SLICED})
        with random.replayed():
            found = self._call_sliced(points, rows) if rows else None
        if found is not None:
            pairs = zip(self._cut(found, rows).values(), self._cut(whole, rows).values(), strict=True)
            if all(a.shape == b.shape and (a - b).norm() <= _ROUNDING * b.norm() + _ROUNDING**1.4 for a, b in pairs):
                self.sliced = set(rows)

    def survey(self, count: int, row_counts: Mapping[int, int] | None = None) -> Survey:
        """In several draws if need be, so that no graph is much larger than a step's."""
        size = count * min(_POOL, max(1, LARGEST_DRAW // count))
        draws = [self.draw(size) for _ in range(math.ceil(_POOL * count / size) if self.points else 1)]
        rows = self.draw_rows({n: _POOL * kept for n, kept in (row_counts or {}).items() if n in self.sliced})
        return self._survey(draws, rows)

    def whole_survey(self, count: int) -> Survey:
        """With all fixed rows. The longest are computed in parts, which is faster and takes far less memory."""
        if not self.sliced:
            return self.survey(count)
        parts = math.ceil((longest := max(self.sliced)) / (_SHORTEST_SLICED - 1))
        draws = [self.draw(math.ceil(_POOL * count / parts)) for _ in range(parts)]
        return self._survey(draws, {longest: torch.arange(longest, device=self.device)})

    def _survey(self, draws: list[Tensor | None], rows: Rows) -> Survey:
        found = []
        for number, points in enumerate(draws):
            part = {length: kept.tensor_split(len(draws))[number] for length, kept in rows.items()}
            found.append({name: term.detach() for name, term in self.terms(points, part).items()})
            check_same_names(found[0], found[-1])
        terms = {name: torch.cat([part[name] for part in found]) for name in found[0]}
        return Survey(torch.cat(draws) if self.points else None, terms, mean_squares(terms), rows)  # type: ignore[arg-type]

    def _cut(self, terms: Terms, rows: Rows) -> Terms:
        return {
            name: term[rows[len(term)]] if len(term) == self.lengths.get(name) and len(term) in rows else term
            for name, term in terms.items()
        }

    def _call(self, points: Tensor | None, mode: AbstractContextManager[Any]) -> Terms:
        arguments = (
            () if points is None else (points.to(self.device, copy=True).requires_grad_(points.is_floating_point()),)
        )
        widening = Widening()
        with widening if self._widening else nullcontext(), mode:
            residuals = self.residuals(*arguments)
        self._widening = widening.needed
        return as_terms(residuals)

    def _call_sliced(self, points: Tensor | None, rows: Rows) -> Terms | None:
        """None for code that cannot run on a part of its rows. A fault of its own shows again when it runs whole."""
        random = RandomState(self.device)
        try:
            terms = self._call(points, Slicing(rows))
            if all(len(terms[name]) in (n, len(rows[n])) for name, n in self.lengths.items() if n in rows):
                return terms
        except Exception:
            pass
        random.restore()
        return None
