"""The rule for parameters without moments: Adam's (Kingma and Ba 2015), with no absolute epsilon."""

from typing import Any

import torch
from torch import Tensor

from pontryagin.control.recorder import working_dtype

SHARE_OF_RADIUS = 0.3
_SHARE_OF_SIZE = 2.0
_SQUARE_DECAY = 0.99


def real_gradient(parameter: Tensor) -> Tensor:
    """The gradient as a dense real tensor of the working precision; it may be `.grad` itself."""
    assert parameter.grad is not None
    gradient = parameter.grad.to_dense().to(working_dtype(parameter))
    return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def update_root_mean_square(root: Tensor, latest: Tensor, steps: int) -> Tensor:
    """In place. Keeping the root, by hypot, serves values whose squares would leave float32's range."""
    rate = (1 - _SQUARE_DECAY) / (1 - _SQUARE_DECAY**steps)
    return torch.hypot(root.mul_((1 - rate) ** 0.5), latest * rate**0.5, out=root)


def diagonal_step(
    parameter: Tensor, gradient: Tensor, state: dict[str, Any], momentum: float, radius: float, decay: float
) -> None:
    if "root_mean_square" not in state:
        state.update(mean=torch.zeros_like(gradient), root_mean_square=torch.zeros_like(gradient), weight=0.0, steps=0)
        # Embeddings start with entries of about 1, and would hardly change at the rate that suits other weights.
        size = parameter.norm() / parameter.numel() ** 0.5 if parameter.ndim > 1 else parameter.new_zeros(())
        state["reach"] = (_SHARE_OF_SIZE * size.abs().to(gradient.dtype)).clamp(SHARE_OF_RADIUS, _SHARE_OF_SIZE)
    if (state["mean"].dtype, state["mean"].device) != (gradient.dtype, gradient.device):  # The model was moved.
        state.update({name: state[name].to(gradient) for name in ("mean", "root_mean_square", "reach")})
    state["steps"] += 1
    state["weight"] = momentum * state["weight"] + 1 - momentum
    mean, root = state["mean"].lerp_(gradient, 1 - momentum), state["root_mean_square"]
    update_root_mean_square(root, gradient, state["steps"])
    if not radius:
        return
    floor = root.mean().mul_(1e-6).add_(torch.finfo(root.dtype).tiny)
    values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
    if decay:
        values.mul_(1 - SHARE_OF_RADIUS * radius * decay)
    values.addcmul_(mean / (root + floor), state["reach"], value=-radius / state["weight"])
