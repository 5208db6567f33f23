"""Kernels that can be differentiated twice, and in evaluation mode; and how far two kernels may differ."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_TF32_TOLERANCE = 2.0**-8  # Four times its spacing


def kernel_tolerance(module: nn.Module, output: Tensor) -> float:
    """The relative difference that rounding explains. cuDNN may round a convolution's factors to TF32 by default."""
    backends: Any = torch.backends
    kernels = [backends.mkldnn.matmul if output.is_cpu else backends.cuda.matmul]
    if any(parameter.ndim > 2 for parameter in module.parameters()):
        kernels.append(backends.mkldnn.conv if output.is_cpu else backends.cudnn.conv)
    if output.dtype == torch.float32 and any(kernel.fp32_precision == "tf32" for kernel in kernels):
        return _TF32_TOLERANCE
    return torch.finfo(output.dtype).eps ** 0.5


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
