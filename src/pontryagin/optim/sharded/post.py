"""Sending tensors and numbers between the ranks of a mesh."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pontryagin.control.layers import working_dtype
from pontryagin.optim.ranks import all_gather

Parcels = list[list[Tensor]]  # For each rank


class Post:
    def __init__(self, parameters: list[Any]) -> None:
        self._group = parameters[0].device_mesh.get_group()
        self.rank, self.ranks = self._group.rank(), self._group.size()
        self.device, self.dtype = parameters[0].device, reduce(torch.promote_types, map(working_dtype, parameters))

    def no_parcels(self) -> Parcels:
        return [[] for _ in range(self.ranks)]

    def exchange(self, outgoing: Parcels, incoming: Parcels, dtype: torch.dtype | None = None) -> None:
        """Fill `incoming[r]` with what rank r has in its `outgoing` for this rank."""
        sent, awaited = ([sum(map(torch.numel, parcel)) for parcel in side] for side in (outgoing, incoming))
        received = torch.empty(sum(awaited), dtype=dtype or self.dtype, device=self.device)
        flat = torch.cat([received[:0], *(x.flatten().to(received) for parcel in outgoing for x in parcel)])
        dist.all_to_all_single(received, flat, awaited, sent, group=self._group)
        targets = [x for parcel in incoming for x in parcel]
        for target, values in zip(targets, received.split([x.numel() for x in targets]), strict=True):
            target.copy_(values.view(target.shape))

    def gather(self, numbers: Iterable[Any]) -> Tensor:
        """Every rank's numbers, as (ranks, numbers) in float64."""
        own = [torch.as_tensor(number, dtype=torch.float64, device=self.device) for number in numbers]
        return all_gather(torch.stack(own), self._group)
