"""Many tensors as one, so that one call serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor


def padded_to(shape: Sequence[int], x: Tensor) -> Tensor:
    """With zeros after the entries of each axis."""
    missing = [wanted - size for wanted, size in zip(shape, x.shape, strict=True)]
    return (
        torch.nn.functional.pad(x, [amount for own in reversed(missing) for amount in (0, own)]) if any(missing) else x
    )


def together(parts: Sequence[Tensor]) -> Tensor:
    """As one vector on the first one's device, so that the host waits once for all of them."""
    return torch.cat([part.reshape(-1).to(parts[0].device) for part in parts])
