"""FastEMSA under DDP: every rank steps every weight, with moments pooled over the ranks' rows."""

import torch
import torch.distributed as dist
from torch import Tensor

from pontryagin.control.joining import together
from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.control.recorder import Recorder
from pontryagin.curvature.moments import Moments, Wanted, measure
from pontryagin.optim.ranks import Ranks, Sampling, all_gather


class Replicas(Ranks):
    alone = False

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def _summed(self, parts: list[Tensor], device: torch.device) -> list[Tensor]:
        dist.all_reduce(flat := together(parts).to(device), group=self._group)
        chunks = flat.split([part.numel() for part in parts])
        return [chunk.view_as(part).to(part) for chunk, part in zip(chunks, parts, strict=True)]

    def _totals(self, counts: list[list[int]], device: torch.device) -> list[list[int]]:
        dist.all_reduce(totals := torch.tensor(counts, device=device), group=self._group)
        return totals.tolist()

    def rows_seen(self, recorder: Recorder, layers: list[AffineLayer]) -> list[int]:
        return self._totals([super().rows_seen(recorder, layers)], layers[0].weight.device)[0] if layers else []

    def from_every_rank(self, numbers: Tensor) -> Tensor:
        return all_gather(numbers, self._group)

    def sampling(self, recorder: Recorder, sides: Wanted) -> Sampling | None:
        """`sides` covers the layers with a gradient, which DDP makes the same on every rank."""
        if not (layers := list(sides)):
            return None
        ledger, device, own_head = recorder.ledger, layers[0].weight.device, recorder.choose_head()
        counts = super().rows_seen(recorder, layers)
        totals, votes = self._totals([counts, [layer is own_head for layer in layers]], device)
        if not any(votes):
            return None
        last = layers[position := votes.index(max(votes))]
        now = ledger.witness(last)
        assert now is not None
        before = ledger.witnessed if last is ledger.last_layer and ledger.witnessed is not None else now
        size = ledger.samples[own_head].size if own_head else now.new_zeros(())
        seen = [(layer, count, total) for layer, count, total in zip(layers, counts, totals, strict=True) if total]
        parts = [before / self._group.size()]
        for layer, count, total in seen:
            own = sides[layer]
            if count:
                inputs, costates, gain, _ = measure(ledger.samples[layer], own, size)
                costates = own.costates.unit(costates) if own else costates
                parts += [part * (count / total) for part in (inputs, costates, gain)]
            else:
                shapes = (own.inputs.moment.shape, own.costates.moment.shape) if own else (0, 0)
                like = layer.weight.new_empty(0, dtype=working_dtype(layer.weight))
                parts += map(like.new_zeros, (*shapes, ()))
        before, *pooled = self._summed(parts, device)
        each = map(Moments, pooled[::3], pooled[1::3], pooled[2::3], (total for _, _, total in seen))
        moments = dict(zip((layer for layer, _, _ in seen), each, strict=True))
        return Sampling(moments, last, totals[position], (before, now), recorder.follows_derivatives)
