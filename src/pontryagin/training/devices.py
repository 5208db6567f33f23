"""The device that a command runs on."""

import os

import torch

from pontryagin.errors import InputError


def usable_device(name: str) -> torch.device:
    """Under `torchrun`, an accelerator named without a number is the one of this process's local rank."""
    try:
        device = torch.device(name)
        if device.type != "cpu" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"PyTorch cannot use the device {name!r} here. Pass `device='cpu'`.") from None
    return device


def cpu_has_bfloat16() -> bool:
    """Where it does not, PyTorch emulates bfloat16 products at a fraction of float32's speed."""
    return torch.cpu._is_avx512_bf16_supported()  # The public `get_capabilities` would need PyTorch 2.11.
