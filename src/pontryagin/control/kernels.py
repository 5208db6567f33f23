"""Kernels that can be differentiated twice, and in evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextmanager
def differentiable_kernels(module: nn.Module) -> Iterator[None]:
    """Inside, attention and the module's recurrent layers are built from ordinary operations.

    The fused kernels have no second derivative, and cuDNN's recurrent ones no first derivative in evaluation mode.
    Its convolutions have both, so cuDNN stays on for a module with no recurrent layer.
    """
    cudnn = torch.backends.cudnn
    suspended = cudnn.enabled and any(isinstance(part, nn.RNNBase) for part in module.modules())
    try:
        if suspended:
            cudnn.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        if suspended:
            cudnn.enabled = True
