"""One side of the curvature of several layers: a moment, and its damped inverse.

What it multiplies is (slots, outputs, inputs). A sample has the moment's shape, and is linear in the rows' products.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor

SQUARE_DECAY = 0.99


def tiny(x: Tensor) -> float:
    return torch.finfo(x.dtype).tiny


def update_root_mean_square(root: Tensor, latest: Tensor, steps: int, decay: float = SQUARE_DECAY) -> Tensor:
    """In place. Keeping the root, by hypot, serves values whose squares would leave float32's range."""
    rate = (1 - decay) / (1 - decay**steps)
    return torch.hypot(root.mul_((1 - rate) ** 0.5), latest * rate**0.5, out=root)


def _mean(diagonal: Tensor, widths: Tensor | None) -> Tensor:
    return diagonal.mean(1, keepdim=True) if widths is None else diagonal.sum(1, keepdim=True).div_(widths)


def damping_scales(diagonal: Tensor, widths: Tensor | None = None) -> Tensor:
    """S, from A's diagonal (slots, width). A large input is damped by its own size, so it drowns no other."""
    scales = torch.maximum(diagonal, _mean(diagonal, widths).clamp_max_(1))
    return torch.where(scales > tiny(diagonal) ** 0.5, scales, 1)


@dataclass
class Factor(ABC):
    """Changes its tensors in place. A `scaled` factor is damped by `damping_scales`, and any other by I."""

    moment: Tensor
    inverse: Tensor
    slots: int
    scaled: bool
    widths: Tensor | None = field(default=None, kw_only=True)  # As (slots, 1), if zeros pad some slots more than others

    @abstractmethod
    def left(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """The inverse times x."""

    @abstractmethod
    def right(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x times the inverse."""

    @abstractmethod
    def outer(self, x: Tensor, y: Tensor) -> Tensor:
        """x yᵀ as a sample. Both are (slots, width, any), and y may be overwritten unless it is x."""

    @abstractmethod
    def diagonal(self, sample: Tensor) -> Tensor:
        """As (slots, width)."""

    @abstractmethod
    def squares(self, x: Tensor) -> Tensor:
        """tr(x · moment · xᵀ) as (slots, 1, 1). May overwrite x."""

    @abstractmethod
    def invert(self, damping: Tensor) -> Tensor:
        """Set the inverse to (X + εS)⁻¹, with an ε for each block. Gives the blocks that failed, which keep theirs."""

    @property
    def mean_diagonal(self) -> Tensor:
        return _mean(self.diagonal(self.moment), self.widths)

    def unit(self, sample: Tensor) -> Tensor:
        """Each slot's part of a sample over its mean diagonal entry."""
        mean = _mean(self.diagonal(sample), self.widths).clamp_min_(tiny(sample))
        return (sample.reshape(self.slots, -1) / mean).view(sample.shape)

    def absorb(self, sample: Tensor, rates: Tensor | float) -> None:
        """Average in a sample, at a rate for each slot. A slot whose sample is zero or not finite keeps its moment."""
        sample = sample.reshape(self.slots, -1)
        total = sample.abs().sum(1, keepdim=True)
        self.moment.view_as(sample).lerp_(
            sample.nan_to_num(0, 0, 0), rates * (total.isfinite() & (total > 0)).to(total)
        )
