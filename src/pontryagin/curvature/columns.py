"""A Jacobian held by blocks of columns: written out, or left as the states and costates that make them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK_ROWS = 128
_COLUMNS_AT_ONCE = 1024  # Fresh memory is slow to touch, so columns are written out a few at a time.
_PAIR_COST = 40  # Of the entrywise work on a pair of uses, in multiplications inside a matrix product
_LEAST_LEFT = 0.01  # Of the uses' squares, in the square of their sum


class Outer(NamedTuple):
    """A matrix of weights' columns. Row i is Σ over uses u of the outer product left[i, u] right[i, u]ᵀ, flattened."""

    left: Tensor  # (rows, uses, the weight's rows)
    right: Tensor  # (rows, uses, the weight's columns)

    @property
    def size(self) -> int:
        return self.left.shape[2] * self.right.shape[2]

    @property
    def uses(self) -> int:
        return self.left.shape[1]

    def pairs_well(self, other: "Outer") -> bool:
        """Whether the product of a row of each takes less work from the factors than from the columns."""
        return self.uses * other.uses * (self.left.shape[2] + self.right.shape[2] + _PAIR_COST) < self.size

    def cancels(self) -> bool:
        """Whether products of rows, taken from the factors, would lose digits to uses that cancel."""
        if self.uses == 1:
            return False
        apart = (self.left.square().sum(2) * self.right.square().sum(2)).sum()
        return not self.row_squares().sum() >= _LEAST_LEFT * apart

    def to(self, dtype: torch.dtype) -> "Outer":
        return Outer(self.left.to(dtype), self.right.to(dtype))

    def rows(self, rows: slice) -> "Outer":
        return Outer(self.left[rows], self.right[rows])

    def written_out(self) -> Tensor:
        return torch.bmm(self.left.mT, self.right).flatten(1)

    def times(self, vector: Tensor) -> Tensor:
        return ((self.left @ vector.view(self.left.shape[2], -1)) * self.right).sum((1, 2))

    def transposed_times(self, vector: Tensor) -> Tensor:
        return ((self.left * vector[:, None, None]).flatten(0, 1).T @ self.right.flatten(0, 1)).flatten()

    def row_squares(self) -> Tensor:
        return ((self.left @ self.left.mT) * (self.right @ self.right.mT)).sum((1, 2))

    def products(self, other: "Outer") -> Tensor:
        """Of each row with each of the other's: Σ (L Lᵀ) ⊙ (R Rᵀ) over pairs of uses."""
        left, right = (own.flatten(0, 1) @ others.flatten(0, 1).T for own, others in zip(self, other, strict=True))
        pairs = left.mul_(right)
        pairs = pairs if self.uses == 1 else pairs.unflatten(0, (-1, self.uses)).sum(1)
        return pairs if other.uses == 1 else pairs.unflatten(1, (-1, other.uses)).sum(2)


def _block_rows(gram: Tensor) -> int:
    return _BLOCK_ROWS if gram.is_cpu else 16 * _BLOCK_ROWS  # An accelerator does better with large products.


def _add_lower_gram(gram: Tensor, dense: Tensor) -> None:
    """The products of all rows, on and below the diagonal: Cholesky's method reads no more, and it halves the work."""
    for start in range(0, len(dense), block := _block_rows(gram)):
        gram[start : start + block, : start + block].addmm_(dense[start : start + block], dense[: start + block].T)


@dataclass
class Stack:
    """A matrix of weights' columns, in a strip of rows for each term. A condition has fewer uses than an equation."""

    strips: list[Outer]

    @property
    def size(self) -> int:
        return self.strips[0].size

    def placed(self) -> Iterator[tuple[slice, Outer]]:
        ends = accumulate(len(strip.left) for strip in self.strips)
        return ((slice(end - len(strip.left), end), strip) for end, strip in zip(ends, self.strips, strict=True))

    def times(self, vector: Tensor) -> Tensor:
        return torch.cat([strip.times(vector) for strip in self.strips])

    def transposed_times(self, vector: Tensor) -> Tensor:
        first, *rest = (strip.transposed_times(vector[rows]) for rows, strip in self.placed())
        return sum(rest, first)

    def row_squares(self) -> Tensor:
        return torch.cat([strip.row_squares() for strip in self.strips])

    def scaled(self, scales: Tensor) -> "Stack":
        return Stack([Outer(left * scales[rows, None, None], right) for rows, (left, right) in self.placed()])

    def add_lower_gram(self, gram: Tensor) -> None:
        """Each pair of strips by the cheaper route."""
        placed = [(rows, strip.to(gram.dtype)) for rows, strip in self.placed()]
        by_columns = []
        for number, (rows, strip) in enumerate(placed):
            for earlier, (columns, other) in enumerate(placed[: number + 1]):
                if not strip.pairs_well(other):
                    by_columns.append((gram[rows, columns], number, earlier))
                    continue
                for start in range(0, len(strip.left), step := max(1, 2 * _block_rows(gram) // strip.uses)):
                    part, before = slice(start, start + step), slice(start + step if other is strip else None)
                    gram[rows, columns][part, before] += strip.rows(part).products(other.rows(before))
        needed = {number: placed[number][1] for _, *pair in by_columns for number in pair}
        left, right = self.strips[0]
        for start in range(0, left.shape[2], step := max(1, _COLUMNS_AT_ONCE // right.shape[2])):
            written = {n: Outer(s.left[..., start : start + step], s.right).written_out() for n, s in needed.items()}
            for block, number, earlier in by_columns:
                if number == earlier:
                    _add_lower_gram(block, written[number])
                else:
                    block.addmm_(written[number], written[earlier].T)


@dataclass
class Jacobian:
    dense: Tensor
    outers: list[Stack] = field(default_factory=list)
    order: Tensor | None = None  # The unknown of each column of `dense` and then `outers`, if there are any of those

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.dense), self.dense.shape[1] if self.order is None else len(self.order)

    def _parts(self, vector: Tensor) -> list[Tensor]:
        sizes = [self.dense.shape[1], *(outer.size for outer in self.outers)]
        return list((vector if self.order is None else vector[self.order]).split(sizes))

    def times(self, vector: Tensor) -> Tensor:
        first, *rest = self._parts(vector)
        return sum(map(Stack.times, self.outers, rest), self.dense @ first)

    def transposed_times(self, vector: Tensor) -> Tensor:
        if self.order is None:
            return vector @ self.dense
        parts = torch.cat([vector @ self.dense, *(outer.transposed_times(vector) for outer in self.outers)])
        return torch.empty_like(parts).index_copy_(0, self.order, parts)

    def row_squares(self) -> Tensor:
        return sum(map(Stack.row_squares, self.outers), self.dense.norm(dim=1).square())

    def scale_rows(self, scales: Tensor) -> None:
        self.dense *= scales[:, None]
        self.outers = [outer.scaled(scales) for outer in self.outers]

    def scale_coefficients(self, units: Tensor) -> None:
        """`units` has an entry for each unknown, which must be 1 in every matrix."""
        self.dense *= self._parts(units)[0]

    def lower_gram(self, dtype: torch.dtype) -> Tensor:
        gram = self.dense.new_zeros(len(self.dense), len(self.dense), dtype=dtype)
        for columns in self.dense.split(_COLUMNS_AT_ONCE, 1):
            _add_lower_gram(gram, columns.to(dtype))
        for outer in self.outers:
            outer.add_lower_gram(gram)
        return gram

    def write_into(self, out: Tensor) -> Tensor:
        if self.order is None:
            return out.copy_(self.dense)
        first, *rest = self._parts(torch.arange(len(self.order), device=out.device))
        out[:, first] = self.dense
        for outer, columns in zip(self.outers, rest, strict=True):
            for rows, strip in outer.placed():
                out[rows, columns] = strip.written_out()
        return out

    def written_out(self) -> Tensor:
        return self.dense if self.order is None else self.write_into(self.dense.new_empty(self.shape))
