"""One layer's state error on data, and the weights in a set that make it least.

The layer gave W·b on the original model's input b, and now receives a. For a change D in its weight,

    E‖(W + D)·a − W·b‖² = tr(D A Dᵀ) − 2 tr(Dᵀ M) + a constant,    A = E[a aᵀ],  M = E[W (b − a) aᵀ]

so M makes up for what earlier layers lost. A bias takes the mean of the error, and the moments are then centred.
With b = a this is the problem of GPTQ (Frantar and others 2023) and SparseGPT (Frantar and Alistarh 2023). Aiming at
the original outputs follows GPFQ (Lybrand and Saab 2021).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.maximisers.into_set import enter_set, in_blocks, joined
from pontryagin.maximisers.sets import WeightSet
from pontryagin.models.attention import PROJECTED
from pontryagin.models.constraints import attach, holder_of

_LARGEST_BLOCK = 4096
_CHUNK = 4096  # Rows at a time
_ENOUGH_ROWS, _ENOUGH_ROWS_AN_INPUT = 32768, 32
_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.005, 0.1


class Solved(NamedTuple):
    layer: AffineLayer
    weight_set: WeightSet
    scale: Tensor | None
    values: dict[nn.Parameter, Tensor]  # Of the weight and the bias

    @torch.no_grad()
    def commit(self) -> None:
        attach(self.layer, self.weight_set, self.scale, calibrated=True)
        for parameter, value in self.values.items():
            parameter.copy_(value)


class _Moments(NamedTuple):
    inputs: Tensor  # A, damped, in blocks
    slope: Tensor  # M
    mean_input: Tensor
    mean_error: Tensor


class _Sums:
    """Over the rows of one input, for each diagonal block of A."""

    def __init__(self, layer: AffineLayer, calls: int) -> None:
        self.layer, self.rows, self._dtype = layer, 0, working_dtype(layer.weight)
        self._blocks = -(-layer.inputs // _LARGEST_BLOCK)
        self._size = size = -(-layer.inputs // self._blocks)
        self._most_rows = -(-max(_ENOUGH_ROWS, _ENOUGH_ROWS_AN_INPUT * size) // calls)
        self._generator = torch.Generator().manual_seed(0)
        self.weights = layer.as_matrices(layer.weight.detach()).to(self._dtype)
        self._by_block = in_blocks(self.weights, self._blocks, size)
        count, zeros = len(self._by_block), self.weights.new_zeros
        self._moment, self._slope = zeros(count, size, size), zeros(count, layer.outputs, size)
        self._origin, self._input_sum, self._error_sum = (zeros(count, 1, n) for n in (size, size, layer.outputs))

    def _rows(self, module: nn.Module, x: Tensor, index: Tensor) -> Tensor:
        rows = self.layer.input_rows(module, torch.atleast_2d(x), index).to(self._dtype)
        return in_blocks(rows.transpose(0, 1), self._blocks, self._size)

    def _joined(self, blocks: Tensor) -> Tensor:
        return joined(blocks, self.layer.groups, self.layer.inputs)

    def _chunks(self, module: nn.Module, x: Tensor, real: Tensor | None) -> Iterator[Tensor]:
        if self.layer.convolution:
            one = x[:1] if x.ndim == self.layer.weight.ndim else x[None]
            count = self.layer.count_rows(module.forward(one.to(self.layer.weight))) * (x.numel() // one.numel())
        else:
            count = x.numel() // self.layer.inputs
        index = torch.randperm(count, generator=self._generator, device="cpu").to(x.device)
        if real is not None and real.shape == x.shape[:-1] and not self.layer.convolution:
            index = index[real.flatten()[index] != 0]
        return (chunk for chunk in index[: self._most_rows].split(_CHUNK) if len(chunk))

    def add(self, module: nn.Module, x: Tensor, original: Tensor | None, real: Tensor | None) -> None:
        if not self.layer.convolution and x.shape[-1] != self.layer.inputs:
            raise ValueError(f"One of the batches gives {module} an input of {tuple(x.shape)}, which does not fit it.")
        if not x.numel():
            return
        for index in self._chunks(module, x, real):
            inputs = self._rows(module, x, index)
            if not self.rows and self.layer.bias is not None:
                self._origin = inputs.mean(1, keepdim=True)  # Raw sums would lose the spread about a large mean.
            shifted = inputs - self._origin
            self.rows += len(index)
            self._moment.baddbmm_(shifted.mT, shifted)
            self._input_sum += shifted.sum(1, keepdim=True)
            if original is not None:
                errors = (self._rows(module, original, index) - inputs) @ self._by_block.mT
                self._slope.baddbmm_(errors.mT, shifted)
                self._error_sum += errors.sum(1, keepdim=True)

    def _damp(self, moment: Tensor) -> None:
        """Few rows show false likenesses between inputs. An input that stayed quiet in them may not always."""
        diagonal = moment.diagonal(dim1=1, dim2=2).clamp_min_(0)
        varying = diagonal[diagonal > torch.finfo(self._dtype).tiny ** 0.75]
        usual = varying.median() if len(varying) else 1.0
        diagonal.copy_(diagonal + (_DAMPING + _DAMPING_FOR_FEW_ROWS * self._size / self.rows) * (diagonal + usual))

    def moments(self) -> _Moments:
        layer, moment, slope = self.layer, self._moment / self.rows, self._slope / self.rows
        mean, mean_error = self._input_sum / self.rows, self._error_sum / self.rows
        if not (moment.isfinite().all() and slope.isfinite().all()):
            raise ValueError(f"On this data, the input of {holder_of(layer)[0]} holds NaN or infinite values.")
        if layer.bias is not None:
            moment.baddbmm_(mean.mT, mean, alpha=-1)
            slope.baddbmm_(mean_error.mT, mean, alpha=-1)
        self._damp(moment)
        mean_error = mean_error.view(layer.groups, -1, layer.outputs).sum(1, keepdim=True)
        return _Moments(moment, self._joined(slope), self._joined(mean + self._origin), mean_error)


class StateError:
    """`calls` is how many calls of the layer share the rows to read.

    Attention's packed projection has three inputs. Their thirds of its rows are solved as groups, with one quota.
    """

    def __init__(self, layer: AffineLayer, calls: int) -> None:
        count = len(PROJECTED[layer.holder[1]]) if layer.holder else 1
        self.layer = layer
        self._sums = [_Sums(replace(layer, weight=part), calls) for part in layer.weight.chunk(count)]  # type: ignore[arg-type]

    @property
    def reached(self) -> bool:
        return all(sums.rows for sums in self._sums)

    def add(self, module: nn.Module, inputs: list[Tensor], originals: list[Tensor] | None, real: Tensor | None) -> None:
        """One call, on `inputs` where the original model had `originals`. `real` is zero at the rows of padding."""
        for number, sums in enumerate(self._sums):
            sums.add(module, inputs[number], originals[number] if originals else None, real)

    def solve(self, weight_set: WeightSet) -> Solved:
        layer, before = self.layer, torch.cat([sums.weights for sums in self._sums])
        moments = _Moments(*map(torch.cat, zip(*(sums.moments() for sums in self._sums), strict=True)))
        codes, scale = enter_set(weight_set, before, moments.slope, moments.inputs)
        weights = codes.to(layer.weight) if scale is None else codes.to(layer.weight) * scale.to(layer.weight)
        values = {layer.weight: layer.as_weight(weights).contiguous()}
        if layer.bias is not None:
            shift = moments.mean_error - moments.mean_input @ (weights - before).mT
            values[layer.bias] = (layer.bias.detach() + shift.flatten()).to(layer.bias)
        return Solved(layer, weight_set, scale, values)
