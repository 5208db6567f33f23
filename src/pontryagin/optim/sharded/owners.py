"""Chooses each parameter's owner, and moves weights and gradients between their shards and their owners.

For a step, the owner's stand-ins are filled from all ranks. The others get no gradient, and so no rule and no state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer
from pontryagin.optim.matrices import other_matrices
from pontryagin.optim.pretrained import trained_among
from pontryagin.optim.ranks import share_out
from pontryagin.optim.sharded.post import Parcels, Post
from pontryagin.optim.sharded.stand_ins import StandIns, hollow


class Owners:
    """Parameters are known here by their stand-ins."""

    def __init__(self, stand_ins: StandIns, post: Post) -> None:
        self._model, self._sharded, self._post = stand_ins.model, stand_ins.sharded, post
        self.rank_of: dict[Tensor, int] = {}
        self.verdicts: dict[Tensor, bool] = {}
        self.moving: list[Tensor] = []  # In this step, on any rank
        self._units: dict[Tensor, tuple[Tensor, ...]] = {}  # A weight and its bias, which one rank must own
        self._met: set[Tensor] = set()

    @property
    def matrices(self) -> list[Tensor]:
        return [whole for whole in self.moving if self._units.get(whole, (None,))[0] is whole]

    def restore(self, rank_of: dict[Tensor, int | None]) -> None:
        self.rank_of, self._met = {whole: rank for whole, rank in rank_of.items() if rank is not None}, set()

    @contextmanager
    def filled(self, parameters: list[Tensor], watched: list[AffineLayer]) -> Iterator[None]:
        """Fills this rank's stand-ins, and shards them again afterwards."""
        listed = [whole for whole in parameters if whole.numel()]
        moving = self.moving = [whole for whole in listed if self._sharded[whole].grad is not None]
        if meeting := not self._met.issuperset(moving):
            self._meet(listed, watched)
        needed = list(dict.fromkeys(part for whole in moving for part in self._units.get(whole, (whole,))))
        own = [whole for whole in needed if self.rank_of[whole] == self._post.rank]
        for whole in own:
            whole.data = whole.new_empty(whole.shape)
            whole.grad = None if self._sharded[whole].grad is None else torch.empty_like(whole)
        try:
            self._post.exchange(*self._parcels(needed, lambda tensor: tensor))
            self._post.exchange(*self._parcels(moving, lambda tensor: tensor.grad))
            if meeting:
                self._judge(own)
            yield
            shards, pieces = self._parcels(moving, lambda tensor: tensor)
            self._post.exchange(pieces, shards)
        finally:
            for whole in own:
                whole.grad, whole.data = None, hollow(whole)

    def _meet(self, listed: list[Any], watched: list[AffineLayer]) -> None:
        """Find owners for the parameters that have their first gradient."""
        self._met.update(self.moving)
        known = set(listed)
        layers: dict[Tensor, AffineLayer] = {layer.weight: layer for layer in watched if layer.weight in known}
        layers |= other_matrices(self._model, listed, layers, {})
        units: list[Any] = [(w, layer.bias) if layer.bias in known else (w,) for w, layer in layers.items()]
        self._units = {part: unit for unit in units for part in unit}
        units = list({unit[0]: unit for unit in (self._units.get(whole, (whole,)) for whole in self.moving)}.values())
        costs = [0.0 if unit[0] in self.rank_of else unit[0].numel() for unit in units]
        for unit, rank in zip(units, share_out(costs, self._post.ranks), strict=True):
            self.rank_of |= dict.fromkeys(unit, next((self.rank_of[p] for p in unit if p in self.rank_of), rank))

    def _judge(self, own: list[Tensor]) -> None:
        """Owners judge what they hold. Weights that are frozen or at rest are gathered, one at a time."""
        found = trained_among(own)
        told = self._post.gather(found.get(whole, -1) for whole in self.moving).amax(0).tolist()
        self.verdicts = {whole: bool(verdict) for whole, verdict in zip(self.moving, told, strict=True) if verdict >= 0}
        for whole, sharded in self._sharded.items():
            if whole.ndim > 1 and whole.numel() and sharded.grad is None:
                self.verdicts |= zip([whole], trained_among([sharded.full_tensor()]).values(), strict=False)

    def _parcels(self, wholes: list[Tensor], part: Any) -> tuple[Parcels, Parcels]:
        """This rank's shards, by owner, and the pieces of its own stand-ins, by the rank that they are the shard of."""
        shards, pieces, ranks = self._post.no_parcels(), self._post.no_parcels(), self._post.ranks
        for whole in wholes:
            shards[self.rank_of[whole]].append(part(self._sharded[whole]).to_local())
            if self.rank_of[whole] == self._post.rank:
                axis = self._sharded[whole].placements[0].dim
                cuts = [-(-whole.shape[axis] // ranks) * rank for rank in range(1, ranks)]
                for parcel, piece in zip(pieces, part(whole).tensor_split(cuts, axis), strict=True):
                    parcel.append(piece)
        return shards, pieces
