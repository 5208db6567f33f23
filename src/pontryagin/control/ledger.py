"""A step's sampled rows. They count once their gradient has reached `.grad`, and go if it is thrown away."""

import math

from torch import Tensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.control.pending import Pending, was_zeroed
from pontryagin.control.rows import Draw, Sample

_WITNESSED_ENTRIES = 4096


class Ledger:
    def __init__(self) -> None:
        self.pending = Pending(self._commit)
        self._forget()

    def reset(self) -> None:
        self.pending.reset()
        self._forget()

    def _forget(self) -> None:
        self.samples: dict[AffineLayer, Sample] = {}
        self.last_layer: AffineLayer | None = None  # The layer whose costate arrived first
        self.witnessed: Tensor | None = None  # Its `witness` after the backward pass
        self._arrivals: dict[AffineLayer, int] = {}

    def witness(self, layer: AffineLayer) -> Tensor | None:
        """Some entries of the layer's gradient: comparing them over time shows whether `.grad` was rescaled."""
        if layer.weight.grad is None:
            return None
        flat = layer.weight.grad.detach().flatten()
        return flat[:: 1 + len(flat) // _WITNESSED_ENTRIES].to(working_dtype(flat), copy=True)

    def rows_so_far(self, layer: AffineLayer) -> int:
        if self._was_zeroed(layer):
            self._forget()
        return sample.calls.count if (sample := self.samples.get(layer)) and sample.calls else 0

    def note_arrival(self, draw: Draw) -> None:
        if not draw.derived:
            self._arrivals.setdefault(draw.layer, len(self._arrivals))

    def stage(self, draw: Draw, gradient: Tensor, hold: bool = False) -> None:
        """`hold` a draw that no graph keeps alive."""
        if not (layer := draw.layer).weight.requires_grad:  # It was frozen after the forward pass.
            return
        if self._was_zeroed(layer):
            self._forget()
        self.pending.watch(layer, layer.weight)
        self.note_arrival(draw)
        self.pending.stage(layer, draw, (gradient, draw if hold else None))

    def _was_zeroed(self, current: AffineLayer) -> bool:
        """As after a step that `GradScaler` skipped."""
        return (last := self.last_layer) is not None and was_zeroed(last.weight, by_values=current is last)

    def _commit(self, layer: AffineLayer, _: Tensor) -> None:
        if not (staged := self.pending.take(layer)):
            return
        sample = self.samples.setdefault(layer, Sample())
        for draw, (gradient, _held) in staged.items():
            sample.add(draw.rows(gradient), draw.derived)
        self.last_layer = min(self.last_layer or layer, layer, key=lambda seen: self._arrivals.get(seen, math.inf))
        if layer is self.last_layer:
            self.witnessed = self.witness(layer)
