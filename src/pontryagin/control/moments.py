"""The second moments A = E[a aᵀ] and G = E[q qᵀ] of a layer's inputs and costates, as diagonal blocks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.control.layers import AffineLayer
from pontryagin.control.rows import Sample

_SMALLEST_LIMIT = 128
_LARGEST_LIMIT = 640
_NARROW = 32
_DIAGONAL_ABOVE = 8192


class Side(NamedTuple):
    """`width` features, padded with zeros to `blocks` blocks of `size`."""

    width: int
    blocks: int
    size: int

    @property
    def padded(self) -> int:
        return self.blocks * self.size

    def __str__(self) -> str:
        if self.blocks == 1:
            return f"{self.width}"
        return f"{self.width} diagonal" if self.size == 1 else f"{self.width} in {self.blocks} blocks"


class Layout(NamedTuple):
    groups: int
    outputs: Side
    inputs: Side
    biased: bool


class Moments(NamedTuple):
    inputs: Tensor  # A: (groups · blocks, size, size)
    costates: Tensor  # G, likewise, up to a factor
    output_size: Tensor  # The root mean square of z


def layout_of(layer: AffineLayer, biased: bool) -> Layout:
    """Blocks no larger than the layer's other side keep time and memory in proportion to the weight."""

    def side(width: int, other: int, extra: int) -> Side:
        if width > _DIAGONAL_ABOVE:
            return Side(width + extra, width + extra, 1)
        # Convolutions reuse their weights, and narrow layers are few: both can afford large blocks.
        cheap = layer.convolution or (other <= _NARROW and width <= 2 * _LARGEST_LIMIT)
        limit = _LARGEST_LIMIT if cheap else min(max(other, _SMALLEST_LIMIT), _LARGEST_LIMIT)
        blocks = -(-width // limit)
        return Side(width + extra, blocks, -(-(width + extra) // blocks))

    return Layout(layer.groups, side(layer.outputs, layer.inputs, 0), side(layer.inputs, layer.outputs, biased), biased)


def _gram(rows: Tensor, side: Side) -> Tensor:
    if missing := side.padded - rows.shape[-1]:
        rows = F.pad(rows, (0, missing))
    blocks = rows.reshape(len(rows), -1, side.size).transpose(0, 1)
    if side.size == 1:
        return blocks.square().sum(1, keepdim=True)
    return torch.bmm(blocks.mT, blocks)


def measure(sample: Sample, layout: Layout) -> Moments:
    """Several uses of a weight add up in G, and each counts in A by its share of G's trace."""
    uses = sample.uses
    tiny = torch.finfo(uses[0].costates.dtype).tiny
    largest = [rows.costates.abs().amax() for rows in uses]
    scale = (largest[0] if len(uses) == 1 else torch.stack(largest).amax()).clamp_min(tiny)
    inputs, costates = [], []
    for rows in uses:
        a = F.pad(rows.inputs, (0, 1), value=float(rows is sample.calls)) if layout.biased else rows.inputs
        inputs.append(_gram(a, layout.inputs).div_(len(a)))
        costates.append(_gram(rows.costates / scale, layout.outputs))
    size = uses[0].outputs.mean().sqrt()
    if len(uses) == 1:
        return Moments(inputs[0], costates[0], size)
    every = torch.stack([g * (rows.count / len(rows.keys)) for g, rows in zip(costates, uses, strict=True)])
    shares = every.diagonal(dim1=2, dim2=3).sum((1, 2)) + tiny
    return Moments(torch.tensordot(shares / shares.sum(), torch.stack(inputs), 1), every.sum(0), size)
