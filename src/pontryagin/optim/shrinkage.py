"""Takes back the growth that noise brings to a hidden layer, in directions where the data has no say.

It is in proportion to the square of the step, so it needs no setting, and ends when a schedule does.
"""

from torch import Tensor

from pontryagin.optim.step_control import Stride

_INTERVAL = 5  # In moves, since it takes more passes over the weights
# Of the weights' first. Where the loss holds them in every direction, they would fade as the head made up for it.
_LEAST_SIZE = 0.5


def is_due(stride: Stride) -> bool:
    return stride.control.steps % _INTERVAL == 0


def shrinkage(
    step: Tensor, size: Tensor, first_size: Tensor, inputs: Tensor, radius: float, momentum: float, progress: float
) -> Tensor:
    """The share of each slot's weights to remove, in radii. `step` is the norm of a move of 1, `size` the weights'.

    A random walk of such moves would grow the weights by (radius · step / size)² / (1 − momentum) each time.
    """
    # While much is left to learn, most growth is signal. So is all of it for a lone input, which has no idle direction.
    noise = (1 - 1 / inputs) * (1 - progress) ** 2
    noise = noise * (size > _LEAST_SIZE * first_size)
    shares = (step / size).square_().mul_(noise).mul_(_INTERVAL * radius / (1 - momentum))
    return shares.nan_to_num_(0).clamp_max_(1)
