"""The few numbers that the step control reads from a sampled step."""

import math

import torch
from torch import Tensor

from pontryagin.optim.closed_form import ClosedForm
from pontryagin.optim.ranks import Ranks
from pontryagin.optim.sampling import Sampling
from pontryagin.optim.step_control import Control, Readings


def _agreement(norms: dict[ClosedForm, Tensor], momentum: float, control: Control, ranks: Ranks) -> float:
    parts = list(norms.values())
    sizes = torch.cat([own.to(parts[0].device) for own in parts], 1).tolist() if parts else [[], []]
    summed, latest = ranks.lengths(sizes)
    ratio = summed / latest if latest else 1.0
    return ratio * ratio * (1 - momentum ** (2 * control.forgetting))


def take_readings(
    sampling: Sampling | None,
    norms: dict[ClosedForm, Tensor],
    momentum: float,
    gradient_size: float,
    control: Control,
    ranks: Ranks,
) -> Readings:
    """`norms` are those of each stack's momentum and gradient. Without rows, the gradient's size gives the energy."""
    agreement = _agreement(norms, momentum, control, ranks)
    if sampling:
        return Readings(
            sampling.energy, sampling.raw_energy, agreement, sampling.concentration, sampling.rows, sampling.derivatives
        )
    energy = 2 * math.log(gradient_size) if gradient_size else -math.inf
    return Readings(energy, energy, agreement, derivatives=True, from_rows=False)
