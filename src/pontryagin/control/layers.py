"""Dense and convolutional layers seen as one thing: z = W·a for each row a.

A dense layer has a row for each input vector, a convolution one for each patch. A transposed convolution spreads
each pixel over a patch. Rows are laid out as (rows, groups, width), and a weight as (groups, outputs, inputs).
"""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from operator import le
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.patches import count_patches, patches

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SPREADING = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def working_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


@dataclass(eq=False)
class AffineLayer:
    """One weight, with every module that is known to apply it."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    transposed: bool
    convolution: bool
    groups: int
    modules: list[nn.Module] = field(default_factory=list)
    table: bool = False  # Whether an embedding looks rows up in it
    output_axes: int = 1  # How many of the weight's first axes count its outputs
    holder: tuple[nn.Module, str] | None = None  # With no `modules`: whose weight it is, and under what name

    @cached_property
    def shape(self) -> torch.Size:
        """A complex weight counts as pairs of reals."""
        return as_real(self.weight.detach()).shape

    @property
    def spreading(self) -> bool:
        return self.convolution and self.transposed

    @cached_property
    def outputs(self) -> int:
        return prod(self.shape[1:]) if self.transposed else prod(self.shape[: self.output_axes]) // self.groups

    @property
    def inputs(self) -> int:
        return self.shape.numel() // (self.groups * self.outputs)

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        return self.groups, self.outputs, self.inputs

    def as_matrices(self, x: Tensor) -> Tensor:
        """The weight, or a tensor of its shape, as (groups, outputs, inputs)."""
        return (x.mT if self.transposed else x).reshape(self.groups, self.outputs, -1)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return (matrices.mT if self.transposed else matrices).reshape(self.weight.shape)

    def count_rows(self, output: Tensor) -> int:
        if self.spreading:
            return count_patches(self.modules[0], self._batched(output))
        return output.numel() // (self.groups * self.outputs)

    def input_rows(self, module: Any, x: Tensor, index: Tensor | None) -> Tensor:
        """The rows `index` (all of them if None) that `module` multiplies by the weight when given x."""
        return self._rows(x, index, module if self.convolution and not self.transposed else None)

    def output_rows(self, z: Tensor, index: Tensor | None) -> Tensor:
        """The matching rows of the output, or of its costate."""
        return self._rows(z, index, self.modules[0] if self.spreading else None)

    def _rows(self, x: Tensor, index: Tensor | None, patched_by: nn.Module | None) -> Tensor:
        if patched_by is not None:
            return self._pick(patches(patched_by, self._batched(x)), self.weight.ndim - 1, index)
        return self._pick(self._batched(x).movedim(1, -1) if self.convolution else x, 1, index)

    def _batched(self, x: Tensor) -> Tensor:
        return x if x.ndim == self.weight.ndim else x[None]

    def _pick(self, x: Tensor, row_dimensions: int, index: Tensor | None) -> Tensor:
        width = prod(x.shape[-row_dimensions:])
        if index is not None:
            # Indexing the view copies the chosen patches only. `unravel_index` would wait on the device.
            sizes = x.shape[:-row_dimensions]
            x = x[tuple(index // prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))]
        return x.reshape(-1, self.groups, width // self.groups)


def _is_transposed_dense(module: nn.Module) -> bool:
    """Hugging Face's GPT-2 family calls its dense layer `Conv1D`, and stores the weight as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _is_affine(module: Any, spreading: bool) -> bool:
    # A subclass with its own forward may do anything with the weight.
    kinds: Any = (nn.Linear, *_CONVOLUTIONS, *(_SPREADING if spreading else ()))
    plain = any(isinstance(module, kind) and module.__class__.forward is kind.forward for kind in kinds)
    if plain and isinstance(module, _SPREADING):  # With wider gaps, the output's size does not give the input's.
        return all(map(le, module.dilation, module.stride))
    return plain or _is_transposed_dense(module)


def _kind(module: Any) -> tuple[bool, bool, int]:
    spreading = isinstance(module, _SPREADING)
    convolution = spreading or isinstance(module, _CONVOLUTIONS)
    return spreading or _is_transposed_dense(module), convolution, getattr(module, "groups", 1)


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag)


def find_affine_layers(model: nn.Module, every: bool = False) -> list[AffineLayer]:
    """The model's dense and convolutional weights, less those that another kind of module also owns.

    `every` adds transposed convolutions, and heads that share an embedding's weight.
    """
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    layers = []
    for weight, sharing in owners.items():
        modules = [module for module in sharing if not (every and is_table(module))]
        own = [dict(module.named_parameters(recurse=False)) for module in modules]
        if not all(_is_affine(m, every and len(modules) == 1) for m in modules):
            continue
        if len(kinds := set(map(_kind, modules))) != 1 or any(named.get("weight") is not weight for named in own):
            continue
        if weight.dtype.is_complex or not (nn.parameter.is_lazy(weight) or weight.numel()):
            continue
        bias = own[0].get("bias")
        # Overlapping patches share a bias, so it is no column of theirs.
        if bias is not None and (owners[bias] != modules or isinstance(modules[0], _SPREADING)):
            bias = None
        layers.append(AffineLayer(weight, bias, *kinds.pop(), modules, table=modules != sharing))
    return layers
