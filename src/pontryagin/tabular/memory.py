"""Recognising that memory has run out."""

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, PyTorch raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
