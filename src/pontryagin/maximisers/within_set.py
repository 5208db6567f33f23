"""The maximiser of a layer's quadratic Hamiltonian, tr(Dᵀ M) − ½ tr(D A Dᵀ), over the moves D that stay in a set.

Codes and M are (groups, outputs, inputs). A is block diagonal, stored as (groups · blocks, size, size).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.maximisers.sets import WeightSet

TURNS = 4
_BARGAIN = 0.25  # Of the price. An entry that gains less gives its room up to the other turns.
_LARGEST_CODES = (1, 2, 3, 4, 5.5, 7, 8, 10, 12, 15, 21, 31, 63, 127)  # What a row's largest entry is tried as


def in_blocks(x: Tensor, blocks: int, size: int) -> Tensor:
    """(groups, rows, inputs) as (groups · blocks, rows, size), padded with zeros."""
    if missing := blocks * size - x.shape[2]:
        x = F.pad(x, (0, missing))
    return x.unflatten(2, (blocks, size)).transpose(1, 2).flatten(0, 1)


def joined(x: Tensor, groups: int, inputs: int) -> Tensor:
    """Undoes `in_blocks`."""
    return x.unflatten(0, (groups, -1)).transpose(1, 2).flatten(2)[..., :inputs]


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


class Turn(NamedTuple):
    """Every `TURNS`-th column, since neighbours are the most alike, and A's part for them."""

    columns: slice
    rows: Tensor  # (groups · blocks, share, size)
    among: Tensor  # (groups · blocks, share, share)
    diagonal: Tensor  # (groups, 1, columns)


def turn_of(metric: Tensor, number: int, groups: int, inputs: int) -> Turn:
    """A's blocks must divide into turns, unless they are smaller."""
    columns = slice(number, None, min(TURNS, metric.shape[-1]))
    among = metric[:, columns, columns].contiguous()
    diagonal = joined(among.diagonal(dim1=1, dim2=2)[:, None], groups, len(range(inputs)[columns]))
    return Turn(columns, metric[:, columns], among, diagonal.contiguous())


class Quota(NamedTuple):
    """For a turn's entries that are not zero."""

    least: int
    room: int
    price: Tensor  # What the entries at the margin gain, over all the turns


def spend(slope: Tensor, move: Tensor, turn: Turn) -> None:
    """Leave M − D A in a slope that is in blocks, for the move D in the turn's columns."""
    slope.baddbmm_(in_blocks(move, len(slope) // len(move), turn.rows.shape[1]), turn.rows, alpha=-1)


def _within_quota(codes: Tensor, gains: Tensor, quota: Quota) -> tuple[Tensor, Tensor]:
    gains, margin, room = gains.flatten(), _BARGAIN * quota.price, quota.room
    if len(claims := (worth := gains > margin).nonzero()[:, 0]) < quota.least:
        claims, room = worth.fill_(True).nonzero()[:, 0], quota.least
    if len(claims) > room:
        lost, places = gains[claims].topk(len(claims) - room, largest=False, sorted=False)
        margin, worth[claims[places]] = lost.max(), False
    return codes.mul_(worth.view(codes.shape)), margin


def take_turn(
    weight_set: WeightSet, codes: Tensor, slope: Tensor, turn: Turn, caution: float, quota: Quota | None = None
) -> tuple[Tensor, Tensor | None]:
    """One step of block coordinate ascent: new codes for the turn's columns, whose codes and slope are given.

    A move must gain `caution` times what the model charges. With a quota, the gain at its margin comes second.
    """
    (blocks, share, _), stiffness = turn.among.shape, caution * turn.diagonal
    if share > 1:
        # Entries that move together can overshoot. A trial shows by how much, and stiffens the row to match.
        trial = weight_set.nearest(wanted := codes.addcdiv(slope, stiffness))
        move = (trial.mul_(_gains(wanted, trial, stiffness).gt_(quota.price)) if quota else trial).sub_(codes)
        pulled = joined(torch.bmm(in_blocks(move, blocks // len(codes), share), turn.among), len(codes), move.shape[2])
        together, alone = pulled.mul_(move).sum(2, keepdim=True), move.square_() @ turn.diagonal.mT
        stiffness = stiffness * together.div_(alone).nan_to_num_(1).clamp_min_(1)
    new = weight_set.nearest(wanted := codes.addcdiv(slope, stiffness))
    return _within_quota(new, _gains(wanted, new, stiffness), quota) if quota else (new, None)
