"""A bounded sample of a layer's input and costate rows, the same however a batch is split."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor

MAX_ROWS = 1024
_MAX_DERIVED_USES = 16


@lru_cache(maxsize=16)
def choose_rows(first: int, count: int, salt: int) -> tuple[Tensor, Tensor | None]:
    """Of the rows numbered from `first`, those with the MAX_ROWS lowest hashes: the hashes, and their positions.

    The positions are None when all rows are kept. A fixed stride would lock onto image columns or token positions.
    """
    with torch.inference_mode(False):
        numbers = torch.arange(first, first + count, device="cpu")
        keys = (numbers * 2654435761 + salt * 1779033703 % 2**32) & 0xFFFFFFFF
        return (keys, None) if count <= MAX_ROWS else keys.topk(MAX_ROWS, largest=False, sorted=False)


@dataclass
class Rows:
    """Rows of shape (kept, groups, width), drawn from `count` in all."""

    inputs: Tensor
    costates: Tensor
    keys: Tensor
    count: int

    def merged(self, other: "Rows") -> "Rows":
        parts = [torch.cat([getattr(self, name), getattr(other, name)]) for name in ("inputs", "costates")]
        keys = torch.cat([self.keys, other.keys])
        if len(keys) > MAX_ROWS:
            keys, index = keys.topk(MAX_ROWS, largest=False, sorted=False)
            parts = [part[index.to(part.device)] for part in parts]
        return Rows(parts[0], parts[1], keys, self.count + other.count)

    def energy(self, factors: Tensor | None) -> Tensor:
        """The logarithm of the summed squared costates; the sum itself can leave float32's range."""
        costates = self.costates if factors is None else self.costates * factors
        largest = costates.abs().amax().clamp_min(torch.finfo(costates.dtype).tiny)
        return ((costates / largest).square().sum() * (self.count / len(self.keys))).log() + 2 * largest.log()

    def concentration(self) -> Tensor:
        """log E[e²]/E[e]² over the rows' energies e: 0 if all are equal, and log n if one row in n carries it all."""
        energies = (self.costates / self.costates.abs().amax()).square().sum((1, 2))
        return (energies.square().mean() / energies.mean().square()).log().nan_to_num(0, 0, 0)


@dataclass
class Sample:
    """What one step saw of a layer: its calls pooled, and its uses inside `create_graph` passes one by one."""

    calls: Rows | None = None
    derived: list[Rows] = field(default_factory=list)

    def add(self, rows: Rows, derived: bool) -> None:
        if derived:
            self.derived = [*self.derived[1 - _MAX_DERIVED_USES :], rows]
        else:
            self.calls = rows if self.calls is None else self.calls.merged(rows)

    @property
    def uses(self) -> list[Rows]:
        return self.derived if self.calls is None else [self.calls, *self.derived]

    @property
    def count(self) -> int:
        return max(rows.count for rows in self.uses)

    @property
    def size(self) -> Tensor:
        """The norm of all the costates."""
        return ((self.energy() - math.log(self.count)) / 2).exp()

    def energy(self, factors: Tensor | None = None) -> Tensor:
        """The logarithm of the mean squared per-row costate, each channel times its factor. For a mean loss."""
        total = torch.stack([rows.energy(factors) for rows in self.uses]).logsumexp(0)
        return total + math.log(self.count)
