"""Which layers are heads: those whose output reaches the loss through no other layer."""

from typing import Any

from torch import Tensor

from pontryagin.control.layers import AffineLayer


class Heads:
    """Marks autograd's nodes rather than holding them, so that it keeps no graph alive and visits each node once."""

    def __init__(self) -> None:
        self._inner: set[AffineLayer] = set()
        self._compiled_inputs: dict[AffineLayer, int] = {}

    def note_call(self, layer: AffineLayer, x: Tensor, z: Tensor, replayed: bool) -> None:
        """A call that is `replayed` in the backward pass has a graph of its own, which shows nothing of its place."""
        waiting: list[Any] = [x.grad_fn]
        while waiting:
            if (node := waiting.pop()) is None:
                continue
            if self not in node.metadata:
                node.metadata[self] = None
                waiting += (earlier for earlier, _ in node.next_functions)
            elif source := node.metadata[self]:
                self._inner.add(source)
        if z.grad_fn is not None:
            z.grad_fn.metadata[self] = layer  # type: ignore[index]
        if replayed:
            self._inner.add(layer)

    def note_compiled_call(self, layer: AffineLayer, x: Tensor) -> None:
        self._compiled_inputs[layer] = x.data_ptr()

    def among(self, layers: list[AffineLayer], last: AffineLayer) -> list[AffineLayer]:
        """`last` comes first. Compiled code hides its graph, so there a head must share its input with `last`."""
        shared = self._compiled_inputs.get(last)
        others = [layer for layer in layers if layer is not last and layer not in self._inner]
        return [last, *(layer for layer in others if self._compiled_inputs.get(layer, shared) == shared)]
