"""The second moments A = E[a aᵀ] and G = E[q qᵀ] of a layer's inputs and costates, as samples for its factors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.control.joining import padded_to
from pontryagin.control.layers import AffineLayer
from pontryagin.control.rows import Sample
from pontryagin.curvature.factor import Factor, tiny


class Sides(NamedTuple):
    """The factors of one layer."""

    inputs: Factor
    costates: Factor
    biased: bool


class Moments(NamedTuple):
    """A and G are empty for a layer whose factors are not being renewed."""

    inputs: Tensor  # A
    costates: Tensor  # G, up to a factor
    gain: Tensor  # The size of the costates over that of the last layer's
    rows: int


Wanted = dict[AffineLayer, Sides | None]  # The layers to measure, with None where only the gain is needed


def _gram(rows: Tensor, factor: Factor) -> Tensor:
    columns = padded_to((*rows.shape[:2], factor.diagonal(factor.moment).shape[1]), rows).permute(1, 2, 0)
    return factor.outer(columns, columns)


def _moments(sample: Sample, sides: Sides) -> tuple[Tensor, Tensor]:
    """Several uses of a weight add up in G, and each counts in A by its share of G's trace."""
    uses = sample.uses
    largest = [rows.costates.abs().amax() for rows in uses]
    scale = (largest[0] if len(uses) == 1 else torch.stack(largest).amax()).clamp_min(tiny(largest[0]))
    inputs, costates = [], []
    for rows in uses:
        a = F.pad(rows.inputs, (0, 1), value=float(rows is sample.calls)) if sides.biased else rows.inputs
        inputs.append(_gram(a, sides.inputs).div_(len(a)))
        costates.append(_gram(rows.costates / scale, sides.costates).mul_(rows.count / len(rows.keys)))
    if len(uses) == 1:
        return inputs[0], costates[0]
    shares = torch.stack([sides.costates.diagonal(own).sum() for own in costates]).add_(tiny(scale))
    return torch.tensordot(shares / shares.sum(), torch.stack(inputs), 1), torch.stack(costates).sum(0)


def measure(sample: Sample, sides: Sides | None, last_size: Tensor) -> Moments:
    """`last_size` is the `Sample.size` of the last layer."""
    size = sample.size
    inputs, costates = _moments(sample, sides) if sides else (size.new_empty(0),) * 2
    return Moments(inputs, costates, (size / last_size.to(size)).nan_to_num_(0, 0, 0), sample.count)
