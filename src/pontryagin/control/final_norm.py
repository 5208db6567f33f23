"""A BatchNorm after the last layer, whose changing gain would pass for a change in the loss."""

from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def final_norms(model: nn.Module, layers: list[AffineLayer]) -> list[nn.Module]:
    """Those that the model lists after all of its layers."""
    modules, affine = list(model.modules()), {module for layer in layers for module in layer.modules}
    last = max((place for place, module in enumerate(modules) if module in affine), default=len(modules))
    return [module for module in modules[last:] if isinstance(module, _BATCH_NORMS)]


@torch.no_grad()
def inverse_gain(norm: Any, z: Tensor) -> Tensor:
    """For each channel, the factor that takes the costate of the norm's input z back to that of its output."""
    batch = norm.training or norm.running_var is None
    variance = z.float().var([0, *range(2, z.ndim)], correction=0) if batch else norm.running_var
    deviation = (variance + norm.eps).sqrt()
    return deviation if norm.weight is None else (deviation / norm.weight).nan_to_num_(0, 0, 0)
