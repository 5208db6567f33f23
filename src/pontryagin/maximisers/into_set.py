"""The maximum of tr(Dᵀ M) − ½ tr(D A Dᵀ) over the moves D that take a weight from outside its set into it.

A free copy and a copy in the set are drawn together by a rising penalty: the alternating direction method of
multipliers, as ALPS (Meng and others 2024) uses it for pruning. Each of its two halves is solved exactly.
"""

import torch
from torch import Tensor

from pontryagin.control.joining import padded_to
from pontryagin.maximisers.sets import WeightSet
from pontryagin.maximisers.within_set import choose, project

_PENALTIES = (0.05, 0.15, 0.45, 1.35)  # Times A's diagonal
_ROUNDS, _CHEAP_ROUNDS = 5, 15  # At each penalty
_CHEAP = 2**28  # Multiplications in a round


def in_blocks(x: Tensor, blocks: int, size: int) -> Tensor:
    """(groups, rows, inputs) as (groups · blocks, rows, size), padded with zeros."""
    return padded_to((*x.shape[:2], blocks * size), x).unflatten(2, (blocks, size)).transpose(1, 2).flatten(0, 1)


def joined(x: Tensor, groups: int, inputs: int) -> Tensor:
    """Undoes `in_blocks`."""
    return x.unflatten(0, (groups, -1)).transpose(1, 2).flatten(2)[..., :inputs]


def _refitted(scale: Tensor, along: Tensor, lengths: Tensor) -> Tensor:
    return torch.where((along > 0) & (lengths > 0), along / lengths, scale)


def enter_set(weight_set: WeightSet, weights: Tensor, slope: Tensor, metric: Tensor) -> tuple[Tensor, Tensor | None]:
    """Codes and scales, as from `project`, whose move D from `weights` has a high tr(Dᵀ M) − ½ tr(D A Dᵀ).

    Shapes are those of `within_set`, with blocks of any size. A must be positive definite.
    """
    (groups, _, inputs), most_nonzero = weights.shape, weight_set.most_nonzero(weights.numel())
    diagonal = metric.diagonal(dim1=1, dim2=2)
    stiffness = joined(diagonal[:, None], groups, inputs)

    def times(x: Tensor, blocks: Tensor) -> Tensor:
        return joined(in_blocks(x, len(blocks) // groups, blocks.shape[-1]) @ blocks, groups, inputs)

    codes, scale = project(weight_set, weights, stiffness)
    scale = torch.ones_like(weights[..., :1]) if scale is None else scale
    allowed, multiplier = codes * scale, torch.zeros_like(weights)
    for penalty in _PENALTIES:
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(metric + torch.diag_embed(penalty * diagonal)))
        spring = penalty * stiffness
        for _ in range(_CHEAP_ROUNDS if weights.numel() * metric.shape[-1] <= _CHEAP else _ROUNDS):
            free = times((allowed - weights).mul_(spring).add_(slope).sub_(multiplier), inverse).add_(weights)
            wanted = free.addcdiv(multiplier, spring)
            codes = choose(weight_set, wanted / scale, stiffness * scale.square(), most_nonzero)
            if weight_set.scaled:
                scale = _refitted(scale, wanted.mul_(codes) @ stiffness.mT, codes.square() @ stiffness.mT)
            allowed = codes * scale
            multiplier.addcmul_(free.sub_(allowed), spring)
    if not weight_set.scaled:
        return codes, None
    pulled = times(codes, metric)
    along = torch.linalg.vecdot(pulled, weights) + torch.linalg.vecdot(slope, codes)
    return codes, _refitted(scale, along[..., None], torch.linalg.vecdot(pulled, codes)[..., None])
