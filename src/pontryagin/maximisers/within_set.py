"""The nearest points of a set, entry by entry and under a quota of zeros.

Codes are (groups, outputs, inputs).
"""

import torch
from torch import Tensor

from pontryagin.maximisers.sets import WeightSet

_LARGEST_CODES = (1, 2, 3, 4, 5.5, 7, 8, 10, 12, 15, 21, 31, 63, 127)  # What a row's largest entry is tried as


def _gains(wanted: Tensor, codes: Tensor, stiffness: Tensor) -> Tensor:
    """Twice what each entry gains by being `codes` rather than 0."""
    return torch.sub(codes, wanted, alpha=2).mul_(codes).mul_(-stiffness)


def _keep_best(codes: Tensor, gains: Tensor, count: int) -> Tensor:
    kept = gains.flatten().topk(count, sorted=False).indices
    return codes.new_zeros(codes.numel()).index_copy_(0, kept, codes.flatten()[kept]).view(codes.shape)


def choose(weight_set: WeightSet, wanted: Tensor, stiffness: Tensor, most_nonzero: int) -> Tensor:
    """The allowed codes that minimise Σ stiffness · (code − wanted)², exactly."""
    codes = weight_set.nearest(wanted)
    if most_nonzero >= codes.numel():
        return codes
    return _keep_best(codes, _gains(wanted, codes, stiffness), most_nonzero)


def project(weight_set: WeightSet, weights: Tensor, stiffness: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Codes, and for a scaled set a positive scale for each row, whose product is close to `weights`.

    `stiffness`, (groups, 1, inputs), weighs each column's squared error.
    """
    largest = weights.abs().amax(-1, keepdim=True)
    stiffness = torch.ones_like(weights[:, :1]) if stiffness is None else stiffness
    if weight_set.sparsity:
        # Each row's best entry goes last, since an empty row is a dead unit.
        strongest, places = (claims := weights.abs().mul_(stiffness.sqrt())).max(-1, keepdim=True)
        claims.scatter_add_(-1, places, (strongest > 0) * strongest.max())
        weights = _keep_best(weights, claims, weight_set.most_nonzero(weights.numel()))
    if not weight_set.scaled:
        return weight_set.nearest(weights), None
    # A row of zeros still needs a scale to grow from.
    usual = largest[largest > 0].median() if largest.any() else 0.1 * weights.shape[-1] ** -0.5
    best, least = torch.where(largest > 0, largest, usual), torch.full_like(largest, torch.inf)
    for scale in [best / divisor for divisor in _LARGEST_CODES]:
        codes = weight_set.nearest(weights / scale)
        fitted = ((weights * codes) @ stiffness.mT) / (codes.square_() @ stiffness.mT)
        scale = torch.where(fitted > 0, fitted, scale)
        error = weight_set.nearest(weights / scale).mul_(scale).sub_(weights).square_() @ stiffness.mT
        better = (error < least) & (largest > 0)
        best, least = torch.where(better, scale, best), torch.where(better, error, least)
    return weight_set.nearest(weights / best), best


def contest(values: Tensor, kept: Tensor, price: Tensor, room: int) -> tuple[Tensor, Tensor, Tensor]:
    """Soft thresholding, renewed: at most `room` entries are kept, and each pays the largest claim that lost.

    An entry claims its size, and also the `price` that it has paid if `kept` is 1 for it. So entries come and go at a
    size near zero. Gives what to add to the `values`, and the new `kept` and `price`.
    """
    claims = values.abs().addcmul_(kept, price)
    new_price = claims.flatten().kthvalue(claims.numel() - room).values
    winners = claims.gt_(new_price)
    return (kept * price).addcmul_(winners, new_price, value=-1).mul_(values.sign()), winners, new_price
