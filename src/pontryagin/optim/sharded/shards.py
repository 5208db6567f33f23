"""The other ranks, when each steps only the parameters that it owns. One that owns nothing takes part all the same."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer
from pontryagin.control.recorder import Recorder
from pontryagin.curvature.moments import Moments, Wanted, measure
from pontryagin.optim.arrangement import Arrangement
from pontryagin.optim.ranks import Ranks, Sampling
from pontryagin.optim.rule import Rule
from pontryagin.optim.sharded.owners import Owners
from pontryagin.optim.sharded.post import Post
from pontryagin.optim.sharded.rows import ShardRecorder
from pontryagin.optim.sharded.stand_ins import StandIns


class Shards(Ranks):
    alone = False

    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        self._stand_ins = StandIns(model, parameters)
        self._post = Post(parameters)
        self._owners = Owners(self._stand_ins, self._post)

    def check(self, parts: Iterable[nn.Module | Tensor]) -> None:
        """`StandIns` checks each parameter as it joins."""

    def recorder_for(self, model: nn.Module, layers: list[AffineLayer]) -> Recorder:
        self._recorder = ShardRecorder(self._stand_ins, layers, self._post)
        return self._recorder

    def judge(self, weights: list[Tensor]) -> dict[Tensor, bool]:
        return self._owners.verdicts

    def standing_in(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
        return self._stand_ins.placed(optimizer)

    @contextmanager
    def at_owners(self, optimizer: torch.optim.Optimizer, layers: list[AffineLayer]) -> Iterator[None]:
        with (
            self._stand_ins.placed(optimizer),
            self._owners.filled([whole for group in optimizer.param_groups for whole in group["params"]], layers),
        ):
            self._head = self._recorder.send_rows(self._owners.rank_of) if self._recorder.sampling else None
            yield

    def step_device(self, rules: list[Rule]) -> torch.device | None:
        return self._post.device if self._owners.moving else None

    def first_matrices(self, arrangement: Arrangement) -> list[Tensor]:
        return self._owners.matrices

    def last_listed(self, arrangement: Arrangement) -> AffineLayer | None:
        moving, own = dict.fromkeys(self._owners.matrices), arrangement.last_listed
        listed = [*moving, *(whole for whole in arrangement.model.parameters() if whole in moving)]
        return own if own and listed and own.weight is listed[-1] else None

    def sum_each(self, numbers: list[Any]) -> list[Any]:
        return list(self._post.gather(numbers).sum(0))

    def terms_of_sum(self, terms: list[Tensor]) -> list[Tensor]:
        return [self._post.gather([sum(term.sum() for term in terms)])[:, 0].to(self._post.dtype)]

    def lengths(self, vectors: list[list[float]]) -> list[float]:
        return super().lengths(self._post.gather(super().lengths(vectors)).T.tolist())

    def sampling(self, recorder: Recorder, sides: Wanted) -> Sampling | None:
        if (last := self._head) is None:
            return None
        ledger = self._recorder.ledger
        figures = (sample.count, sample.size) if (sample := ledger.samples.get(last)) else (0, 0)
        rows, size, before, now = self.sum_each([*figures, *ledger.sizes_then_and_now()])
        # An entry for the head on every rank, since the reaches ask whether any layer was measured.
        empty = size.new_empty(0)
        moments = {last: Moments(empty, empty, empty, int(rows))}
        moments |= {own: measure(ledger.samples[own], sides[own], size) for own in sides if own in ledger.samples}
        return Sampling(moments, last, int(rows), (before, now), derivatives=False)

    def from_every_rank(self, numbers: Tensor) -> Tensor:
        return self._post.gather(numbers)

    def saved(self, parameters: list[Tensor]) -> dict[str, Any]:
        owners = [self._owners.rank_of.get(self._stand_ins.of(parameter)) for parameter in parameters]
        return {"shards": {"place": [self._post.rank, self._post.ranks], "owners": owners}}

    def restore(self, progress: dict[str, Any], parameters: list[Tensor]) -> None:
        self._owners.restore(dict(zip(map(self._stand_ins.of, parameters), progress["shards"]["owners"], strict=True)))
