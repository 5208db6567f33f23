"""Keeps a hidden layer's early moves small beside its weights.

Whitening lets a move be large in directions that the inputs hardly fill. Early on the inputs keep turning into those
directions, and a few such moves can collapse a transformer to a constant.
"""

import torch
from torch import Tensor

_SHARE_OF_WEIGHTS = 0.8  # That a radius of 1 may move them by, at the start
_NARROW = 32  # A layer with fewer inputs or outputs, as a first one or an adapter's, may move further in proportion.
_USUAL_ROW = 3**-0.5  # The length that PyTorch draws. A layer that starts smaller has to be free to grow.
_LEAST_SHARE = 0.1  # So that a layer with tiny inputs soon has the weights that they need


def restraint(step: Tensor, size: Tensor, reach: Tensor, widths: tuple[Tensor, Tensor], progress: float) -> Tensor:
    """The share of each slot's move to take, as (slots, 1, 1).

    `step` is the norm of the move for a radius of 1, and `size` that of the weights. `reach` is over all outputs
    together, and `widths` count the inputs and the outputs.
    """
    root = widths[1].sqrt()
    leeway = (_NARROW / torch.minimum(*widths)).clamp_min_(1) * (reach / root).clamp_min_(1)
    allowed = size.clamp_min(_USUAL_ROW * root).mul_(leeway).mul_(_SHARE_OF_WEIGHTS / progress**0.5)
    return allowed.div_(step).nan_to_num_(1).clamp_(_LEAST_SHARE, 1)
