"""The maximiser of a layer's quadratic Hamiltonian, tr(Dᵀ M) − ρ/2 · tr(Dᵀ (G + εI) D (A + εS)).

It is D ∝ (G + εI)⁻¹ M (A + εS)⁻¹: algebraically K-FAC's damped step with the empirical Fisher matrix (Martens and
Grosse 2015), and FOOF's (Benzing 2022) when G = I. ρ is the multiplier that gives D unit size.

M and D are (slots, outputs, inputs).
"""

import torch
from torch import Tensor

from pontryagin.curvature.factor import Factor

_FLATTENING = 0.85


def _flatten(slope: Tensor, half: Tensor, direction: Tensor, chosen: Tensor) -> Tensor:
    """One Newton-Schulz step toward the polar factor of the whitened slope X: X − c·X XᵀX / ‖XᵀX‖.

    Takes M, (G + εI)⁻¹ M and the direction, and returns the second for the new X. It needs no matrix roots, because
    D Mᵀ and Dᵀ M have the eigenvalues of XᵀX.
    """
    wide = slope.shape[1] <= slope.shape[2]
    gram = torch.bmm(direction, slope.mT) if wide else torch.bmm(direction.mT, slope)
    gram.div_(gram.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1))
    gram.mul_((gram * gram.mT).sum((1, 2), keepdim=True).clamp_min_(1 / gram.shape[1]).rsqrt_().mul_(chosen))
    return half.baddbmm(gram, half, alpha=-_FLATTENING) if wide else half.baddbmm(half, gram, alpha=-_FLATTENING)


def maximise(
    slope: Tensor, costates: Factor, inputs: Factor, spectral: Tensor | None, spare: Tensor
) -> tuple[Tensor, Tensor]:
    """The maximiser's direction D for M = `slope`, and its squared size tr(D (A + εS) Dᵀ) as (slots, 1, 1).

    D is written over `slope`, by way of `spare`. `spectral` is 1 for each slot that takes the spectral norm, which
    bounds the worst direction rather than the mean, and so holds back the few that dominate.
    """
    half = costates.left(slope, spare)
    if spectral is not None and min(slope.shape[1:]) > 1:
        half = _flatten(slope, half, inputs.right(half), spectral)
    direction = inputs.right(half, slope)
    return direction, half.mul_(direction).sum((1, 2), keepdim=True)
