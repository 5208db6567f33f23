"""The second moments A = E[a aᵀ] and G = E[q qᵀ] of a layer's inputs and costates, as diagonal blocks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.control.rows import Sample
from pontryagin.curvature.blocks import Layout, Side
from pontryagin.curvature.factor import tiny


class Moments(NamedTuple):
    inputs: Tensor  # A: (groups · blocks, size, size)
    costates: Tensor  # G, likewise, up to a factor
    gain: Tensor  # The size of the costates over that of the last layer's


def _gram(rows: Tensor, side: Side) -> Tensor:
    if missing := side.padded - rows.shape[-1]:
        rows = F.pad(rows, (0, missing))
    blocks = rows.reshape(len(rows), -1, side.size).transpose(0, 1)
    if side.size == 1:
        return blocks.square().sum(1, keepdim=True)
    return torch.bmm(blocks.mT, blocks)


def measure(sample: Sample, layout: Layout, last_size: Tensor) -> Moments:
    """Several uses of a weight add up in G, and each counts in A by its share of G's trace.

    `last_size` is the `Sample.size` of the last layer.
    """
    uses = sample.uses
    largest = [rows.costates.abs().amax() for rows in uses]
    scale = (largest[0] if len(uses) == 1 else torch.stack(largest).amax()).clamp_min(tiny(largest[0]))
    inputs, costates = [], []
    for rows in uses:
        a = F.pad(rows.inputs, (0, 1), value=float(rows is sample.calls)) if layout.biased else rows.inputs
        inputs.append(_gram(a, layout.inputs).div_(len(a)))
        costates.append(_gram(rows.costates / scale, layout.outputs))
    every = torch.stack([g * (rows.count / len(rows.keys)) for g, rows in zip(costates, uses, strict=True)])
    traces = every.diagonal(dim1=2, dim2=3).sum((1, 2))
    gain = (traces.sum().sqrt_() * (scale / last_size.to(scale))).nan_to_num_(0, 0, 0)
    if len(uses) == 1:
        return Moments(inputs[0], costates[0], gain)
    shares = traces + tiny(traces)
    return Moments(torch.tensordot(shares / shares.sum(), torch.stack(inputs), 1), every.sum(0), gain)
