"""Takes back the growth that noise brings to a hidden layer, in directions where the data has no say.

It is in proportion to the square of the step, so it needs no setting, and ends when a schedule does.
"""

import torch
from torch import Tensor

from pontryagin.optim.step_control import Stride

_INTERVAL = 5  # In moves, since it takes more passes over the weights


def is_due(stride: Stride) -> bool:
    return stride.control.steps % _INTERVAL == 0 and stride.control.progress < 1


def shrinkage(move: Tensor, weights: Tensor, inputs: Tensor, radius: float, momentum: float, progress: float) -> Tensor:
    """The share of each slot's weights to remove, in radii, as (slots, 1, 1). `move` is for a radius of 1.

    A random walk of such moves would grow the weights by (radius · |move| / |weights|)² / (1 − momentum) each time.
    """
    step, size = (torch.linalg.vector_norm(own, dim=(1, 2), keepdim=True) for own in (move, weights))
    # While much is left to learn, most growth is signal. So is all of it for a lone input, which has no idle direction.
    noise = (1 - 1 / inputs) * (1 - progress) ** 2
    return step.div_(size).square_().mul_(noise).mul_(_INTERVAL * radius / (1 - momentum)).nan_to_num_(0).clamp_max_(1)
