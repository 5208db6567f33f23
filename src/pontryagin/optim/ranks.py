"""Working with the other ranks of a `torch.distributed` job."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer
from pontryagin.control.recorder import Recorder
from pontryagin.curvature.moments import Moments, Wanted, measure
from pontryagin.models.constraints import set_of
from pontryagin.optim.arrangement import Arrangement
from pontryagin.optim.checks import check_not_sharded
from pontryagin.optim.pretrained import trained_among
from pontryagin.optim.rule import Rule


class Sampling(NamedTuple):
    """What the ranks have made of a sampled step's rows. All but `moments` is the same on each."""

    moments: dict[AffineLayer, Moments]  # Of the layers that this rank owns
    last: AffineLayer  # The head
    rows: int  # Of the head, in the whole batch
    witnessed: tuple[Tensor, Tensor]  # Some of the gradient after the backward pass, and the same of it now
    derivatives: bool


def process_group(distributed: "bool | dist.ProcessGroup") -> "dist.ProcessGroup | None":
    """The group that an optimizer's `distributed=` names, or None if there is nobody else in it."""
    if distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if distributed is True else distributed
    return group if dist.get_world_size(group) > 1 else None


def share_out(costs: list[float], ranks: int) -> list[int]:
    """An owner for each job: the dearest job first, each to the rank with least work so far."""
    loads, owners = [0.0] * ranks, [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


class Ranks:
    """All that FastEMSA asks of the other ranks, answered for one process. Every rank must make the same calls.

    A weight's owner is the rank that takes its step. `Replicas` share out the rows, and `Shards` the weights too.
    """

    alone = True

    def check(self, parts: Iterable[nn.Module | Tensor]) -> None:
        check_not_sharded(parts, "FastEMSA")

    def recorder_for(self, model: nn.Module, layers: list[AffineLayer]) -> Recorder:
        return Recorder(model, layers, need_rows=set_of)  # The rule for a set takes no A from gradients.

    def judge(self, weights: list[Tensor]) -> dict[Tensor, bool]:
        return trained_among(weights)

    def standing_in(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
        """Within it, the parameters are plain tensors of their whole shapes."""
        return nullcontext()

    def at_owners(self, optimizer: torch.optim.Optimizer, layers: list[AffineLayer]) -> AbstractContextManager[None]:
        """Within it, they also have their values, gradients and rows on the ranks that own them."""
        return nullcontext()

    def step_device(self, rules: list[Rule]) -> torch.device | None:
        """None if no rank has anything to move."""
        return rules[0].weights[0].device if rules else None

    def first_matrices(self, arrangement: Arrangement) -> list[Tensor]:
        return [stack.weights[0] for stack in arrangement.closed_forms]

    def last_listed(self, arrangement: Arrangement) -> AffineLayer | None:
        """None on a rank that does not own it."""
        return arrangement.last_listed

    def sum_each(self, numbers: list[Any]) -> list[Any]:
        """Each of the numbers, summed over the owners."""
        return numbers

    def terms_of_sum(self, terms: list[Tensor]) -> list[Tensor]:
        """Tensors whose entries add up to those of all the owners' terms."""
        return terms

    def lengths(self, vectors: list[list[float]]) -> list[float]:
        """The norm of each vector, of which each owner has a part."""
        return [math.hypot(*vector) for vector in vectors]

    def rows_seen(self, recorder: Recorder, layers: list[AffineLayer]) -> list[int]:
        """How many rows each layer had in this step's sample, in the whole batch."""
        samples = recorder.ledger.samples
        return [samples[layer].count if layer in samples else 0 for layer in layers]

    def sampling(self, recorder: Recorder, sides: Wanted) -> Sampling | None:
        ledger, last = recorder.ledger, recorder.choose_head()
        now = ledger.witness(ledger.last_layer) if ledger.last_layer else None
        if last is None or now is None or ledger.witnessed is None:
            return None
        size = ledger.samples[last].size
        moments = {layer: measure(own, sides[layer], size) for layer, own in ledger.samples.items() if layer in sides}
        return Sampling(
            moments, last, ledger.samples[last].count, (ledger.witnessed, now), recorder.follows_derivatives
        )

    def from_every_rank(self, numbers: Tensor) -> Tensor:
        """As (ranks, numbers)."""
        return numbers[None]

    def saved(self, parameters: list[Tensor]) -> dict[str, Any]:
        """What a `state_dict` must say of the ranks."""
        return {}

    def restore(self, progress: dict[str, Any], parameters: list[Tensor]) -> None:
        """Take back what `saved` gave."""


def all_gather(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_gather(every := [torch.empty_like(own) for _ in range(group.size())], own, group=group)
    return torch.stack(every)
