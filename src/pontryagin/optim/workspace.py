"""Layers of one shape laid out as one batch of matrices, each bias as a last column."""

from typing import Any

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.blocks import Layout


class Workspace:
    """`matrices` is (slots, outputs, inputs), padded with zeros. A group of a convolution is a slot."""

    def __init__(self, layers: list[AffineLayer], layout: Layout) -> None:
        first, self._groups = layers[0], layout.groups
        shape = len(layers), layout.groups, layout.outputs.padded, layout.inputs.padded
        whole = torch.zeros(shape, dtype=working_dtype(first.weight), device=first.weight.device)
        self.matrices, used = whole.flatten(0, 1), whole[:, :, : layout.outputs.width].squeeze(1)
        weights = used[..., : layout.inputs.width - layout.biased]
        self._weights = (weights.mT if first.transposed else weights.unflatten(-1, first.weight.shape[1:])).unbind()
        self._biases = used[..., layout.inputs.width - 1].unbind() if layout.biased else ()

    def _grouped(self, tensors: list[Any]) -> list[Any]:
        return tensors if self._groups == 1 else [tensor.unflatten(0, (self._groups, -1)) for tensor in tensors]

    def fill(self, weights: list[Any], biases: list[Any]) -> Tensor:
        """From tensors shaped like the layers' weights and biases."""
        torch._foreach_copy_(self._weights + self._biases, self._grouped(weights + biases))
        return self.matrices

    def add_to(self, weights: list[Any], factor: float, biases: list[Any], bias_factor: float) -> None:
        torch._foreach_add_(self._grouped(weights), self._weights, alpha=factor)
        if biases:
            torch._foreach_add_(self._grouped(biases), self._biases, alpha=bias_factor)
