"""The maximiser of a layer's quadratic Hamiltonian, tr(Dᵀ M) − ρ/2 · tr(Dᵀ (G + εI) D (A + εS)).

It is D ∝ (G + εI)⁻¹ M (A + εS)⁻¹: algebraically K-FAC's damped step with the empirical Fisher matrix (Martens and
Grosse 2015), and FOOF's (Benzing 2022) when G = I. ρ is the multiplier that gives D unit size.

M and D are (layers, outputs, inputs). A and G are block diagonal, stored as (layers · blocks, size, size).
"""

import torch
from torch import Tensor

_FLATTENING = 0.85


def _tiny(x: Tensor) -> float:
    return torch.finfo(x.dtype).tiny


def _diagonals(blocks: Tensor, layers: int) -> Tensor:
    return blocks.diagonal(dim1=1, dim2=2).reshape(layers, -1)


def unit_diagonal(blocks: Tensor, layers: int) -> Tensor:
    """Each layer's matrix divided by its mean diagonal entry."""
    mean = _diagonals(blocks, layers).mean(1, keepdim=True).clamp_min(_tiny(blocks))
    return (blocks.reshape(layers, -1) / mean).view(blocks.shape)


def input_scales(inputs: Tensor, layers: int) -> Tensor:
    """The diagonal of S, (layers · blocks, size). A large input is damped by its own size, so it drowns no other."""
    diagonals = _diagonals(inputs, layers)
    scales = torch.maximum(diagonals, diagonals.mean(1, keepdim=True).clamp_max(1))
    return torch.where(scales > _tiny(inputs) ** 0.5, scales, 1).view(inputs.shape[:2])


def inverse_factor(blocks: Tensor, damping: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """(X + εS)⁻¹, and which blocks failed to factorise.

    `damping` holds ε for each block, and `scales` the diagonal of S, which is the identity if None.
    """
    shrink = None if scales is None else scales.rsqrt()[:, None]
    damped = blocks.clone() if shrink is None else shrink.mT * blocks * shrink
    damped.diagonal(dim1=1, dim2=2).add_(damping[:, None])
    if blocks.shape[-1] == 1:
        factor = damped.rsqrt()
        failed = ~factor.isfinite().flatten()
    else:
        lower, errors = torch.linalg.cholesky_ex(damped)
        identity = torch.eye(blocks.shape[-1], dtype=blocks.dtype, device=blocks.device)
        factor = torch.linalg.solve_triangular(lower, identity.expand_as(lower), upper=False)
        failed = errors != 0
    factor = factor if shrink is None else factor * shrink
    return torch.bmm(factor.mT, factor), failed


def _left(blocks: Tensor, x: Tensor) -> Tensor:
    if len(blocks) == len(x):
        return torch.bmm(blocks, x)
    if blocks.shape[-1] == 1:
        return x * blocks.view(len(x), -1, 1)
    return torch.bmm(blocks, x.reshape(len(blocks), -1, x.shape[-1])).view(x.shape)


def _right(x: Tensor, blocks: Tensor) -> Tensor:
    return torch.bmm(x, blocks) if len(blocks) == len(x) else _left(blocks.mT, x.mT).mT


def _flatten(slope: Tensor, half: Tensor, direction: Tensor) -> Tensor:
    """One Newton-Schulz step toward the polar factor of the whitened slope X: X − c·X XᵀX / ‖XᵀX‖.

    Takes M, (G + εI)⁻¹ M and the direction, and returns the second for the new X. It needs no matrix roots, because
    D Mᵀ and Dᵀ M have the eigenvalues of XᵀX.
    """
    wide = slope.shape[1] <= slope.shape[2]
    gram = torch.bmm(direction, slope.mT) if wide else torch.bmm(direction.mT, slope)
    gram.div_(gram.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1).clamp_min_(_tiny(gram)))
    gram.mul_((gram * gram.mT).sum((1, 2), keepdim=True).clamp_min_(1 / gram.shape[1]).rsqrt_())
    return half.baddbmm(gram, half, alpha=-_FLATTENING) if wide else half.baddbmm(half, gram, alpha=-_FLATTENING)


def maximise(slope: Tensor, costate_factor: Tensor, input_factor: Tensor, spectral: bool) -> tuple[Tensor, Tensor]:
    """The maximiser's direction D for M = `slope`, and its squared size tr(D (A + εS) Dᵀ) as (layers, 1, 1).

    The factors come from `inverse_factor`. The spectral norm bounds the worst direction rather than the mean, so it
    holds back the few directions that dominate.
    """
    slope = slope / slope.abs().amax((1, 2), keepdim=True).clamp_min_(_tiny(slope))
    half = _left(costate_factor, slope)
    direction = _right(half, input_factor)
    if spectral and min(slope.shape[1:]) > 1:
        half = _flatten(slope, half, direction)
        direction = _right(half, input_factor)
    return direction, half.mul_(direction).sum((1, 2), keepdim=True)
