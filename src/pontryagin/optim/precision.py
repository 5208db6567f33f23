"""Keeps an optimizer's own arithmetic at full precision, whatever the model's is."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Inverses with a condition number of a million survive neither autocast nor products with a 10-bit mantissa."""
    products: Any = torch.backends.mkldnn.matmul if device.type == "cpu" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    asked = products.fp32_precision
    if rounding := asked not in ("ieee", "none"):
        products.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext():
            yield
    finally:
        if rounding:
            products.fp32_precision = asked
