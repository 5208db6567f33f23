"""A factor of diagonal blocks, stored as (slots · blocks, size, size). One block is dense, and size 1 diagonal."""

import torch
from torch import Tensor

from pontryagin.curvature.factor import Factor, damping_scales


def input_scales(inputs: Tensor, slots: int, widths: Tensor | None = None) -> Tensor:
    """The diagonal of S, (slots · blocks, size)."""
    return damping_scales(inputs.diagonal(dim1=1, dim2=2).reshape(slots, -1), widths).view(inputs.shape[:2])


def _times_left(blocks: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    if len(blocks) == len(x):
        return torch.bmm(blocks, x, out=out)
    if blocks.shape[-1] == 1:
        return torch.mul(x, blocks.view(len(x), -1, 1), out=out)
    product = torch.bmm(blocks, x.reshape(len(blocks), -1, x.shape[-1])).view(x.shape)
    return product if out is None else out.copy_(product)


def _times_right(x: Tensor, blocks: Tensor, out: Tensor | None) -> Tensor:
    if len(blocks) == len(x):
        return torch.bmm(x, blocks, out=out)
    return _times_left(blocks.mT, x.mT, None if out is None else out.mT).mT


class Blocks(Factor):
    def left(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return _times_left(self.inverse, x, out)

    def right(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return _times_right(x, self.inverse, out)

    def outer(self, x: Tensor, y: Tensor) -> Tensor:
        count, size, _ = self.moment.shape
        if size == 1:
            return (x.square() if y is x else y.mul_(x)).sum(2).reshape(count, 1, 1)
        return torch.bmm(x.reshape(count, size, -1), y.reshape(count, size, -1).mT)

    def diagonal(self, sample: Tensor) -> Tensor:
        return sample.diagonal(dim1=1, dim2=2).reshape(self.slots, -1)

    def squares(self, x: Tensor) -> Tensor:
        return _times_right(x, self.moment, None).mul_(x).sum((1, 2), keepdim=True)

    def invert(self, damping: Tensor) -> Tensor:
        shrink = input_scales(self.moment, self.slots, self.widths).rsqrt()[:, None] if self.scaled else None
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
