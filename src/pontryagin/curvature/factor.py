"""One side of the curvature of several layers of a shape: a moment, and its damped inverse.

A moment is block diagonal, stored as (slots · blocks, size, size). What it multiplies is (slots, outputs, inputs).
"""

from dataclasses import dataclass

import torch
from torch import Tensor


def tiny(x: Tensor) -> float:
    return torch.finfo(x.dtype).tiny


def normalised(x: Tensor) -> Tensor:
    """Each slot over its largest entry, so that no product of them leaves float32's range."""
    return x / x.abs().amax((1, 2), keepdim=True).clamp_min_(tiny(x))


def diagonals(blocks: Tensor, slots: int) -> Tensor:
    return blocks.diagonal(dim1=1, dim2=2).reshape(slots, -1)


def unit_diagonal(blocks: Tensor, slots: int) -> Tensor:
    """Each slot's matrix divided by its mean diagonal entry."""
    mean = diagonals(blocks, slots).mean(1, keepdim=True).clamp_min(tiny(blocks))
    return (blocks.reshape(slots, -1) / mean).view(blocks.shape)


def input_scales(inputs: Tensor, slots: int) -> Tensor:
    """The diagonal of S, (slots · blocks, size). A large input is damped by its own size, so it drowns no other."""
    own = diagonals(inputs, slots)
    scales = torch.maximum(own, own.mean(1, keepdim=True).clamp_max(1))
    return torch.where(scales > tiny(inputs) ** 0.5, scales, 1).view(inputs.shape[:2])


def times_left(blocks: Tensor, x: Tensor) -> Tensor:
    if blocks.shape[0] == x.shape[0]:
        return torch.bmm(blocks, x)
    if blocks.shape[-1] == 1:
        return x * blocks.view(len(x), -1, 1)
    return torch.bmm(blocks, x.reshape(len(blocks), -1, x.shape[-1])).view(x.shape)


def times_right(x: Tensor, blocks: Tensor) -> Tensor:
    return torch.bmm(x, blocks) if blocks.shape[0] == x.shape[0] else times_left(blocks.mT, x.mT).mT


@dataclass
class Factor:
    """Changes its two tensors in place. A `scaled` factor is damped by `input_scales`, and any other by I."""

    moment: Tensor
    inverse: Tensor
    slots: int
    scaled: bool

    def left(self, x: Tensor) -> Tensor:
        return times_left(self.inverse, x)

    def right(self, x: Tensor) -> Tensor:
        return times_right(x, self.inverse)

    @property
    def mean_diagonal(self) -> Tensor:
        return diagonals(self.moment, self.slots).mean(1, keepdim=True)

    def absorb(self, sample: Tensor, rates: Tensor | float) -> None:
        """Average in a sample, at a rate for each slot. A slot whose sample is zero or not finite keeps its moment."""
        sample = sample.reshape(self.slots, -1)
        total = sample.abs().sum(1, keepdim=True)
        self.moment.view_as(sample).lerp_(
            sample.nan_to_num(0, 0, 0), rates * (total.isfinite() & (total > 0)).to(total)
        )

    def outer(self, x: Tensor, y: Tensor) -> Tensor:
        """The blocks of x yᵀ, with a mean diagonal of 1. The rows of x and y run along this side."""
        x, y = (z.reshape(len(self.moment), -1, z.shape[-1]) for z in (x, y))
        return unit_diagonal(torch.bmm(x, y.mT), self.slots)

    def invert(self, damping: Tensor) -> Tensor:
        """Set the inverse to (X + εS)⁻¹, with an ε for each block. Gives the blocks that failed, which keep theirs."""
        shrink = input_scales(self.moment, self.slots).rsqrt()[:, None] if self.scaled else None
        damped = self.moment.clone() if shrink is None else shrink.mT * self.moment * shrink
        damped.diagonal(dim1=1, dim2=2).add_(damping[:, None])
        if damped.shape[-1] == 1:
            root = damped.rsqrt()
            failed = ~root.isfinite().flatten()
        else:
            lower, errors = torch.linalg.cholesky_ex(damped)
            identity = torch.eye(damped.shape[-1], dtype=damped.dtype, device=damped.device)
            root, failed = torch.linalg.solve_triangular(lower, identity.expand_as(lower), upper=False), errors != 0
        root = root if shrink is None else root * shrink
        torch.where(failed[:, None, None], self.inverse, torch.bmm(root.mT, root), out=self.inverse)
        return failed
