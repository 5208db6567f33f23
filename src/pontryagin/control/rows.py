"""A bounded sample of a layer's input and costate rows, the same however a batch is split."""

import math
from dataclasses import dataclass, field
from functools import lru_cache

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer, working_dtype

_MOST_ROWS, _LEAST_ROWS = 1024, 64
_MOST_ENTRIES = 2**22
_MOST_CANDIDATES = 2**16
_MAX_DERIVED_USES = 16


def most_rows(width: int) -> int:
    """How many are kept of rows whose two sides have this many entries: fewer for a head over a vocabulary."""
    return max(_LEAST_ROWS, min(_MOST_ROWS, _MOST_ENTRIES // width))


@lru_cache(maxsize=16)
def choose_rows(first: int, count: int, salt: int, most: int) -> tuple[Tensor, Tensor | None]:
    """Of the rows numbered from `first`, the `most` with the lowest hashes: the hashes, and their positions.

    The positions are None when all rows are kept. A fixed stride would lock onto image columns or token positions. Of
    very many rows, only one in each run of `gap` is hashed, and its hash is lowered to stand for them all.
    """
    with torch.inference_mode(False):
        gap = -(-count // _MOST_CANDIDATES)
        runs = torch.arange(count // gap, device="cpu")
        positions = runs * gap + ((runs + salt) ** 2 * 40503 >> 8) % gap
        keys = ((first + positions) * 2654435761 + salt * 1779033703 % 2**32 & 0xFFFFFFFF) // gap
        if count <= most:
            return keys, None
        keys, chosen = keys.topk(most, largest=False, sorted=False)
        return keys, positions[chosen]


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
        if len(keys) > (most := most_rows(self.inputs[0].numel() + self.costates[0].numel())):
            keys, index = keys.topk(most, largest=False, sorted=False)
            parts = [part[index.to(part.device, non_blocking=True)] for part in parts]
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


@dataclass(eq=False)
class Draw:
    """The rows chosen from one use of a weight, of which one side waits for the gradient of the use's result.

    A call of the layer knows its inputs and waits for costates. Differentiating a use with `create_graph=True` makes
    a derived use, in the opposite direction, which knows the other side.
    """

    layer: AffineLayer
    module: nn.Module | None
    known: Tensor
    call_inputs: Tensor
    keys: Tensor
    index: Tensor | None
    count: int
    backward: bool = False
    derived: bool = False

    def _far_side(self, gradient: Tensor) -> Tensor:
        if self.backward:
            return self.layer.input_rows(self.module, gradient.detach(), self.index).to(self.known.dtype)
        return self.layer.output_rows(gradient.detach(), self.index).to(self.known.dtype)

    def reversed(self, gradient: Tensor) -> "Draw":
        same = self.call_inputs, self.keys, self.index, self.count
        return Draw(self.layer, self.module, self._far_side(gradient), *same, not self.backward, derived=True)

    def rows(self, gradient: Tensor) -> Rows:
        far = self._far_side(gradient)
        inputs, costates = (far, self.known) if self.backward else (self.known, far)
        if self.derived:
            # Only the product of the two sides has a meaning here, so give the inputs the size they have in a call.
            tiny = torch.finfo(inputs.dtype).tiny
            largest = inputs.abs().amax().clamp_min(tiny)
            inputs = inputs / largest
            ratio = (inputs.norm() / self.call_inputs.norm().clamp_min(tiny)).clamp_min(tiny)
            inputs, costates = inputs / ratio, costates * (ratio * largest)
        return Rows(inputs, costates, self.keys, self.count)


def draw_rows(layer: AffineLayer, module: nn.Module | None, x: Tensor, first: int, count: int, salt: int) -> Draw:
    """Of the `count` rows that the layer makes of x, which are numbered from `first`."""
    keys, index = choose_rows(first, count, salt, most_rows(layer.groups * (layer.inputs + layer.outputs)))
    index = None if index is None else index.to(x.device, non_blocking=True)
    inputs = layer.input_rows(module, x.detach(), index).to(working_dtype(layer.weight), copy=index is None)
    return Draw(layer, module, inputs, inputs, keys, index, count)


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
