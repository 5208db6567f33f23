"""The terminal cost Φ: named losses, and the rule that targets never broadcast."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


def _shaped_like(output: Tensor, target: Tensor) -> Tensor:
    if output.squeeze().shape != target.squeeze().shape:
        raise ValueError(
            f"The model's output has shape {tuple(output.shape)} and the target {tuple(target.shape)}. They must match."
        )
    return target.reshape(output.shape).to(output.dtype)


def squared_error(output: Tensor, target: Tensor) -> Tensor:
    return F.mse_loss(output, _shaped_like(output, target))


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """Softmax cross-entropy against class numbers or class probabilities.

    Classes lie along the last dimension if the target's shape allows it, as for text, and otherwise along the second.
    """
    if output.shape[1:].numel() == 1:
        raise ValueError("cross_entropy needs one output for each class. For a single one, use binary_cross_entropy.")
    if target.shape == output.shape:
        along_last = output.ndim == 2 or bool(((target.sum(-1) - 1).abs() < 0.02).all())
        output, target = (part.flatten(0, -2) if along_last else part for part in (output, target.to(output.dtype)))
        return F.cross_entropy(output, target)
    if target.is_floating_point() and not target.equal(target.round()):
        raise ValueError("cross_entropy needs whole class numbers as targets, or one probability for each class.")
    if target.shape in (output.shape[:-1], (*output.shape[:-1], 1)):
        return F.cross_entropy(output.flatten(0, -2), target.flatten().long())
    return F.cross_entropy(output, target.long())


def binary_cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    """One sigmoid cross-entropy for each class, against a 0 or 1 for each, or against class numbers."""
    if output.ndim == 2 and output.shape[1] > 1 and target.numel() == len(output):
        target = F.one_hot(target.flatten().long(), output.shape[1])
    if ((target < 0) | (target > 1)).any():
        raise ValueError("binary_cross_entropy needs targets from 0 to 1. Recode the two labels as 0 and 1.")
    return F.binary_cross_entropy_with_logits(output, _shaped_like(output, target))


_NAMED: dict[str, Loss] = {
    "mse": squared_error,
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": binary_cross_entropy,
}


def resolve_loss(loss: str | Loss) -> Loss:
    if isinstance(loss, str):
        if (name := loss.lower().replace("-", "_")) not in _NAMED:
            raise ValueError(f"Unknown loss {loss!r}. Use one of {', '.join(_NAMED)}, or a function (output, target).")
        # Hugging Face models wrap their output.
        return lambda output, target: _NAMED[name](getattr(output, "logits", output), target)

    def unbroadcast(output: Tensor, target: Tensor) -> Tensor:
        comparable = isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim != target.ndim
        if comparable and output.squeeze().shape == target.squeeze().shape:
            target = target.reshape(output.shape)
        return loss(output, target)

    return unbroadcast
