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
_FEWEST_COMPARED = 7
_SAME, _ROUNDING, _LEAST_GAP = 1e-6, 1e-10, 1e-14  # The gap slicing may leave: of a term now, at first, and outright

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
    _first_squares: dict[str, float] = field(default_factory=dict)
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
        self._first_squares = mean_squares(whole)
        rows = self.draw_rows({n: FIRST_COUNT for n in self.lengths.values() if n >= _SHORTEST_SLICED})
        with random.replayed():
            if rows and self._slicing_gives(self._cut(whole, rows), points, rows):
                self.sliced = set(rows)

    def survey(self, count: int, row_counts: Mapping[int, int] | None = None) -> Survey:
        """In several draws if need be, so that no graph is much larger than a step's."""
        size = count * min(_POOL, max(1, LARGEST_DRAW // count))
        draws = [self.draw(size) for _ in range(math.ceil(_POOL * count / size) if self.points else 1)]
        self._check_slicing()
        rows = self.draw_rows({n: _POOL * kept for n, kept in (row_counts or {}).items() if n in self.sliced})
        found = []
        for number, points in enumerate(draws):
            part = {length: kept.tensor_split(len(draws))[number] for length, kept in rows.items()}
            found.append({name: term.detach() for name, term in self.terms(points, part).items()})
            check_same_names(found[0], found[-1])
        terms = {name: torch.cat([part[name] for part in found]) for name in found[0]}
        return Survey(torch.cat(draws) if self.points else None, terms, mean_squares(terms), rows)  # type: ignore[arg-type]

    def whole_squares(self, count: int) -> dict[str, float]:
        """Mean squares over all fixed rows. Sliced terms are computed in parts, which takes far less memory."""
        squares = self.survey(count, dict.fromkeys(self.sliced, FIRST_COUNT)).mean_squares
        for length in sorted(self.sliced):
            names = [name for name, n in self.lengths.items() if n == length]
            points, others = self.draw(FIRST_COUNT), self.draw_rows(dict.fromkeys(self.sliced - {length}, FIRST_COUNT))
            squares |= dict.fromkeys(names, 0.0)
            for part in torch.arange(length, device=self.device).tensor_split(length // (_SHORTEST_SLICED - 1) + 1):
                found = mean_squares(self.terms(points, others | {length: part}))
                squares |= {name: squares[name] + found[name] * len(part) / length for name in names}
        return squares

    def _check_slicing(self) -> None:
        """Ends it if a row's value depends on the company it keeps, as through a mean that was 0 at the start."""
        if not self.sliced:
            return
        with RandomState(self.device).replayed():
            points, rows = self.draw(FIRST_COUNT), self.draw_rows(dict.fromkeys(self.sliced, FIRST_COUNT))
            with RandomState(self.device).replayed():
                terms = self.terms(points, rows)
            names = [name for name, n in self.lengths.items() if n in rows]
            few = max(_FEWEST_COMPARED, *(terms[name].shape[1] + 1 for name in names))
            terms |= {name: terms[name][:few] for name in names}
            if not self._slicing_gives(terms, points, {n: kept[:few] for n, kept in rows.items()}):
                self.sliced = set()

    def _slicing_gives(self, expected: Terms, points: Tensor | None, rows: Rows) -> bool:
        if (found := self._call_sliced(points, rows)) is None:
            return False
        found = self._cut(found, rows)
        if any(found[name].shape != term.shape for name, term in expected.items()):
            return False
        gaps = mean_squares({name: found[name].nan_to_num() - term.nan_to_num() for name, term in expected.items()})
        # Rounding follows the size of what cancels in a residual, for which its size at the start stands.
        return not any(
            gaps[name] > _SAME**2 * square + _ROUNDING**2 * self._first_squares[name] + _LEAST_GAP**2
            for name, square in mean_squares({name: term.nan_to_num() for name, term in expected.items()}).items()
        )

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
            terms = self._call(points, slicing := Slicing(rows))
            fitting = (len(terms[name]) in (n, len(rows[n])) for name, n in self.lengths.items() if n in rows)
            if all(fitting) and not slicing.lost_a_write:
                return terms
        except Exception:
            pass
        random.restore()
        return None
