"""The second moments A = E[a aᵀ] and G = E[q qᵀ] of a layer's inputs and costates, as samples for its factors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.control.joining import padded_to
from pontryagin.control.rows import Sample
from pontryagin.curvature.factor import Factor, tiny


class Sides(NamedTuple):
    """The factors of one layer."""

    inputs: Factor
    costates: Factor
    biased: bool


class Moments(NamedTuple):
    inputs: Tensor  # A
    costates: Tensor  # G, up to a factor
    gain: Tensor  # The size of the costates over that of the last layer's


def _gram(rows: Tensor, factor: Factor) -> Tensor:
    columns = padded_to((*rows.shape[:2], factor.diagonal(factor.moment).shape[1]), rows).permute(1, 2, 0)
    return factor.outer(columns, columns)


def measure(sample: Sample, sides: Sides, last_size: Tensor) -> Moments:
    """Several uses of a weight add up in G, and each counts in A by its share of G's trace.

    `last_size` is the `Sample.size` of the last layer.
    """
    uses = sample.uses
    largest = [rows.costates.abs().amax() for rows in uses]
    scale = (largest[0] if len(uses) == 1 else torch.stack(largest).amax()).clamp_min(tiny(largest[0]))
    inputs, costates = [], []
    for rows in uses:
        a = F.pad(rows.inputs, (0, 1), value=float(rows is sample.calls)) if sides.biased else rows.inputs
        inputs.append(_gram(a, sides.inputs).div_(len(a)))
        costates.append(_gram(rows.costates / scale, sides.costates).mul_(rows.count / len(rows.keys)))
    traces = torch.stack([sides.costates.diagonal(own).sum() for own in costates])
    gain = (traces.sum().sqrt_() * (scale / last_size.to(scale))).nan_to_num_(0, 0, 0)
    if len(uses) == 1:
        return Moments(inputs[0], costates[0], gain)
    shares = traces + tiny(traces)
    return Moments(torch.tensordot(shares / shares.sum(), torch.stack(inputs), 1), torch.stack(costates).sum(0), gain)
