"""Layers laid out as one batch of matrices, each bias as a last column."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer, as_real
from pontryagin.optim.rule import Gradients, dense_gradient

_PRIVATE_ENTRIES = 2**16  # Smaller stacks have buffers of their own, which saves filling them twice.


class Scratch:
    """Three buffers that large stacks use in turn. Fresh memory would cost a CPU more than the step's arithmetic."""

    def __init__(self, like: Tensor) -> None:
        self._like, self.entries = like.new_empty(0), 0
        self.holder: Workspace | None = None  # Whose gradient is in the first buffer

    @cached_property
    def buffers(self) -> Tensor:
        return self._like.new_zeros(3, self.entries)


Scratches = dict[tuple[torch.dtype, torch.device], Scratch]


def _shaped_as_weight(layer: AffineLayer, matrices: Tensor) -> Tensor:
    """A view of (outputs, inputs), which has a first axis for the groups if there are several."""
    if layer.transposed:
        return matrices.mT.unflatten(-1, layer.shape[1:])
    matrices = matrices.unflatten(-1, layer.shape[layer.output_axes :])
    return matrices.unflatten(0, layer.shape[: layer.output_axes]) if layer.output_axes > 1 else matrices


class Workspace:
    """Each buffer has the shape and strides of `like`: (slots, outputs, inputs), padded with zeros."""

    def __init__(self, layers: list[AffineLayer], biased: bool, like: Tensor, shared: Scratches) -> None:
        self._layers, self._biased, self._like = layers, biased, like
        self._weights = [layer.weight for layer in layers]
        self._biases = [layer.bias for layer in layers] if biased else []
        self._parameters: list[Any] = [*self._weights, *self._biases]
        self._plain = layers[0].groups == 1 and not layers[0].weight.is_complex()
        self._gradient_of: Gradients = dense_gradient
        self._scratch = Scratch(like)
        if like.numel() > _PRIVATE_ENTRIES:
            self._scratch = shared.setdefault((like.dtype, like.device), self._scratch)
        self._scratch.entries = max(self._scratch.entries, like.numel())

    @cached_property
    def buffers(self) -> tuple[Tensor, ...]:
        """The first is the one that is filled and added from. The other two are free."""
        return tuple(buffer.as_strided(self._like.shape, self._like.stride()) for buffer in self._scratch.buffers)

    @cached_property
    def _margins(self) -> list[Tensor]:
        outputs = min(layer.outputs for layer in self._layers)
        inputs = min(layer.inputs for layer in self._layers) + self._biased
        return [margin for margin in (self.buffers[0][:, outputs:], self.buffers[0][..., inputs:]) if margin.numel()]

    @cached_property
    def _views(self) -> list[Tensor]:
        """Of the first buffer: one for each weight, and then one for each bias."""
        weights, biases = [], []
        slots = self.buffers[0].chunk(len(self._layers))
        for layer, own in zip(self._layers, slots, strict=True):
            used = own[:, : layer.outputs].squeeze(0)
            weights.append(_shaped_as_weight(layer, used[..., : layer.inputs]))
            if self._biased:
                biases.append(used[..., layer.inputs])
        return weights + biases

    def _as_viewed(self, tensors: list[Any]) -> list[Any]:
        if self._plain:
            return tensors
        groups = self._layers[0].groups
        return [tensor.unflatten(0, (groups, -1)) if groups > 1 else as_real(tensor) for tensor in tensors]

    def _fill(self, tensors: list[Any]) -> Tensor:
        for margin in self._margins:
            margin.zero_()
        torch._foreach_copy_(self._views, self._as_viewed(tensors))
        return self.buffers[0]

    def gradient(self, keep: bool) -> Tensor:
        """In the first buffer. With `keep`, the caller leaves it as it is, and the next call may reuse it."""
        if self._scratch.holder is not self:
            self._fill([*map(self._gradient_of, self._parameters)])
        self._scratch.holder = self if keep else None
        return self.buffers[0]

    def fresh_gradient(self, gradient_of: Gradients) -> Tensor:
        self._scratch.holder, self._gradient_of = None, gradient_of
        return self.gradient(keep=True)

    def weights(self, biases: bool = True) -> Tensor:
        self._scratch.holder = None
        filled = self._fill(self._parameters)
        if self._biases and not biases:
            torch._foreach_zero_(self._views[len(self._weights) :])
        return filled

    def add_to_weights(self, factor: float, bias_factor: float) -> None:
        count = len(self._weights)
        torch._foreach_add_(self._as_viewed(self._weights), self._views[:count], alpha=factor)
        if self._biases:
            torch._foreach_add_(self._as_viewed(self._biases), self._views[count:], alpha=bias_factor)
