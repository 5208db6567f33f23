"""Dense and convolutional layers seen as one thing: z = W·a for each row a.

A dense layer has a row for each input vector, a convolution one for each patch. Rows are laid out as
(rows, groups, width), and a weight as (groups, outputs, inputs).
"""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def working_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


@dataclass(eq=False)
class AffineLayer:
    """One weight, with every module that is known to apply it."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    transposed: bool
    convolution: bool
    groups: int
    modules: list[nn.Module] = field(default_factory=list)

    @cached_property
    def outputs(self) -> int:
        return self.weight.shape[self.transposed] // self.groups

    @property
    def inputs(self) -> int:
        return self.weight.numel() // (self.groups * self.outputs)

    def as_matrices(self, x: Tensor) -> Tensor:
        """The weight, or a tensor of its shape, as (groups, outputs, inputs)."""
        return (x.mT if self.transposed else x).reshape(self.groups, self.outputs, -1)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return (matrices.mT if self.transposed else matrices).reshape(self.weight.shape)

    def count_rows(self, output: Tensor) -> int:
        return output.numel() // (self.groups * self.outputs)

    def input_rows(self, module: Any, x: Tensor, index: Tensor | None) -> Tensor:
        """The rows `index` (all of them if None) that `module` multiplies by the weight when given x."""
        if not self.convolution:
            return self._pick(x, 1, index)
        dimensions = self.weight.ndim - 2
        x = self._batched(x)
        if any(padding := _padding(module)):
            x = F.pad(x, padding, "constant" if module.padding_mode == "zeros" else module.padding_mode)
        for axis, (size, stride, gap) in enumerate(
            zip(module.kernel_size, module.stride, module.dilation, strict=True)
        ):
            x = x.unfold(axis + 2, gap * (size - 1) + 1, stride)[..., ::gap]
        return self._pick(x.movedim(1, dimensions + 1), dimensions + 1, index)

    def output_rows(self, z: Tensor, index: Tensor | None) -> Tensor:
        """The matching rows of the output, or of its costate."""
        return self._pick(self._batched(z).movedim(1, -1) if self.convolution else z, 1, index)

    def _batched(self, x: Tensor) -> Tensor:
        return x if x.ndim == self.weight.ndim else x[None]

    def _pick(self, x: Tensor, row_dimensions: int, index: Tensor | None) -> Tensor:
        width = prod(x.shape[-row_dimensions:])
        if index is not None:
            # Indexing the view copies the chosen patches only.
            x = x[torch.unravel_index(index, x.shape[:-row_dimensions])]
        return x.reshape(-1, self.groups, width // self.groups)


def _padding(conv: Any) -> list[int]:
    """A convolution's padding, in the order that `F.pad` takes."""
    if conv.padding == "valid":
        return []
    if conv.padding == "same":
        totals = [gap * (size - 1) for size, gap in zip(conv.kernel_size, conv.dilation, strict=True)]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    return [side for side in reversed(conv.padding) for _ in range(2)]


def _is_transposed_dense(module: nn.Module) -> bool:
    """Hugging Face's GPT-2 family calls its dense layer `Conv1D`, and stores the weight as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _is_affine(module: nn.Module) -> bool:
    # A subclass with its own forward may do anything with the weight.
    return _is_transposed_dense(module) or any(
        isinstance(module, kind) and type(module).forward is kind.forward for kind in (nn.Linear, *_CONVOLUTIONS)
    )


def find_affine_layers(model: nn.Module) -> list[AffineLayer]:
    """The model's dense and convolutional weights, less those that another kind of module also owns."""
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    layers = []
    for weight, modules in owners.items():
        own = [dict(module.named_parameters(recurse=False)) for module in modules]
        if not all(map(_is_affine, modules)) or any(named.get("weight") is not weight for named in own):
            continue
        kinds = {(_is_transposed_dense(m), isinstance(m, _CONVOLUTIONS), getattr(m, "groups", 1)) for m in modules}
        if len(kinds) > 1 or weight.dtype.is_complex or not (nn.parameter.is_lazy(weight) or weight.numel()):
            continue
        bias = own[0].get("bias")
        if bias is not None and owners[bias] != modules:
            bias = None
        layers.append(AffineLayer(weight, bias, *kinds.pop(), modules))
    return layers
