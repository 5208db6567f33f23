"""Records rows from the whole weights that FSDP makes for a pass, and sends each layer's rows to its owner."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.control.ledger import Ledger
from pontryagin.control.recorder import Recorder
from pontryagin.control.rows import Rows, Sample
from pontryagin.optim.sharded.post import Post
from pontryagin.optim.sharded.stand_ins import Place, StandIns


class ShardLedger(Ledger):
    """A stand-in has no gradient during a pass, so the shard's is witnessed, once FSDP has reduced it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def _forget(self) -> None:
        super()._forget()
        self._reduced: tuple[Any, Tensor] | None = None  # A parameter, and its shard's gradient's size after backward

    def follow(self, layer: AffineLayer, weight: Tensor, shard: Tensor) -> None:
        if self.pending.watch(layer, weight):
            self.pending.hooks.append(shard.register_post_accumulate_grad_hook(partial(self._on_reduced, layer)))

    def _on_reduced(self, layer: AffineLayer, shard: Any) -> None:
        if layer is self.last_layer:
            self._reduced = shard, self._size(shard)

    def _size(self, shard: Any) -> Tensor:
        return shard.grad.to_local().abs().sum(dtype=self._dtype)

    def _was_zeroed(self, current: AffineLayer) -> bool:
        return self._reduced is not None and self._reduced[0].grad is None

    def sizes_then_and_now(self) -> tuple[Any, Any]:
        if self._reduced is None or self._reduced[0].grad is None:
            return 0.0, 0.0
        return self._reduced[1], self._size(self._reduced[0])


class ShardRecorder(Recorder):
    ledger: ShardLedger

    def __init__(self, stand_ins: StandIns, layers: list[AffineLayer], post: Post) -> None:
        super().__init__(stand_ins.model, layers, ShardLedger(post.dtype))
        self._sharded, self._post, self._watched = stand_ins.sharded, post, list(layers)
        for block in stand_ins.model.modules():
            if isinstance(block, FSDPModule):
                inside = set(block.modules())
                places = [place for place in stand_ins.places if place[0] in inside and place[2] in self._layers]
                self._hooks.before(block, torch.compiler.disable(partial(self._on_block, places)))

    def _on_block(self, places: list[Place], block: nn.Module, arguments: Any) -> None:
        for module, name, whole in places if self.sampling else ():
            weight, layer = getattr(module, name), self._layers[whole]
            whole.requires_grad_(weight.requires_grad)
            if weight.requires_grad and not isinstance(weight, DTensor):
                self._layers[weight] = layer
                self.ledger.follow(layer, weight, self._sharded[whole])

    def send_rows(self, rank_of: dict[Tensor, int]) -> AffineLayer | None:
        """Afterwards the samples are those of this rank's layers, from the whole batch. Gives the agreed head."""
        post, head = self._post, self.choose_head()
        calls = {layer: sample.calls for layer, sample in self.ledger.samples.items() if sample.calls}
        counts = [(len(rows.keys), rows.count) if (rows := calls.get(layer)) else (0, 0) for layer in self._watched]
        table = post.gather([self._watched.index(head) if head in calls else -1, *(n for own in counts for n in own)])
        votes, *columns = table.long().T.tolist()
        agreed = next((self._watched[vote] for vote in votes if vote >= 0), None)
        sent, awaited, sent_keys, awaited_keys = (post.no_parcels() for _ in range(4))
        arriving: list[tuple[AffineLayer, Rows]] = []
        for layer, kept, totals in zip(self._watched, columns[::2], columns[1::2], strict=True):
            owner = rank_of.get(layer.weight, 0 if layer is agreed else None)
            if owner is not None and (rows := calls.get(layer)):
                sent[owner] += rows.inputs, rows.costates / post.ranks  # As FSDP averages the gradients
                sent_keys[owner].append(rows.keys)
            for rank in (rank for rank in range(post.ranks) if kept[rank] and owner == post.rank):
                empty = partial(layer.weight.new_empty, dtype=working_dtype(layer.weight))
                sides = [empty(kept[rank], layer.groups, width) for width in (layer.inputs, layer.outputs)]
                keys = torch.empty(kept[rank], dtype=torch.int64, device="cpu")
                awaited[rank] += sides
                awaited_keys[rank].append(keys)
                arriving.append((layer, Rows(sides[0], sides[1], keys, totals[rank])))
        post.exchange(sent, awaited)
        post.exchange(sent_keys, awaited_keys, torch.int64)
        self.ledger.samples = {}
        for layer, rows in arriving:
            self.ledger.samples.setdefault(layer, Sample()).add(rows, derived=False)
        return agreed
