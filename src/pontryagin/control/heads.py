"""Which layers are heads, whose output reaches the loss through no other layer, and which the loss weighs most."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from pontryagin.control.final_norm import inverse_gain
from pontryagin.control.layers import AffineLayer
from pontryagin.control.rows import Sample
from pontryagin.control.uses import walk

_TAKEOVER = math.log(30)  # How much more energy a head needs to replace the one that leads
Reader = Callable[[Any], AffineLayer | None]  # Is shown each node once, and gives the layer that it finds there


class Heads:
    """For one step. Marks autograd's nodes rather than holding them, so that it keeps no graph alive."""

    def __init__(self) -> None:
        self.latest: tuple[AffineLayer, ref[Tensor]] | None = None  # The latest call of this pass, and its output
        self._inner: set[AffineLayer] = set()
        self._compiled_inputs: dict[AffineLayer, int] = {}
        self._inverse_gains: dict[AffineLayer, Tensor | None] = {}

    def _enter(self, read: Reader, inner: bool, node: Any) -> bool:
        if new := self not in node.metadata:
            node.metadata[self] = read(node)
        if (layer := node.metadata[self]) and inner:
            self._inner.add(layer)
        elif layer and new:
            walk((source for source, _ in node.next_functions), partial(self._enter, read, True))
        return new

    def note_call(self, layer: AffineLayer, x: Tensor, z: Tensor, replayed: bool, read: Reader) -> None:
        """A call that is `replayed` in the backward pass has a graph of its own, which shows nothing of its place."""
        walk([x.grad_fn], partial(self._enter, read, True))
        self.latest = layer, ref(z)
        if z.grad_fn is not None:
            z.grad_fn.metadata[self] = layer  # type: ignore[index]
        if replayed:
            self._inner.add(layer)

    def note_outputs(self, outputs: list[Tensor], read: Reader) -> None:
        walk([output.grad_fn for output in outputs], partial(self._enter, read, False))

    def note_compiled_call(self, layer: AffineLayer, x: Tensor) -> None:
        self._compiled_inputs[layer], self.latest = x.data_ptr(), None

    def note_final_norm(self, norm: nn.Module, x: Tensor) -> None:
        if self.latest:
            layer, z = self.latest
            self._inverse_gains[layer] = inverse_gain(norm, x, layer, direct=z() is x)

    def energy(self, layer: AffineLayer, sample: Sample) -> Tensor:
        return sample.energy(self._inverse_gains.get(layer))

    def choose(self, samples: dict[AffineLayer, Sample], last: AffineLayer, leading: AffineLayer | None) -> AffineLayer:
        """`last` is a head. Compiled code hides its graph, so there any other must share its input with `last`."""
        shared = self._compiled_inputs.get(last)
        others = [layer for layer in samples if layer is not last and layer not in self._inner]
        heads = [last, *(layer for layer in others if self._compiled_inputs.get(layer, shared) == shared)]
        if len(heads) == 1:
            return last
        energies = torch.stack([self.energy(head, samples[head]).to(last.weight.device) for head in heads]).tolist()
        leading = leading if leading in heads else last
        return max(zip(heads, energies, strict=True), key=lambda pair: pair[1] + _TAKEOVER * (pair[0] is leading))[0]
