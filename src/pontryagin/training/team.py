"""The processes that train one model together under `torchrun`; usually there is just one."""

import atexit
import gc
import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pontryagin.control.tensors import widest_float


def _leave() -> None:
    # A DDP wrapper in a reference cycle keeps the group's threads alive, and they abort a Python that is shutting down.
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


class Team:
    def __init__(self, device: torch.device, alone: bool = False) -> None:
        """Joins the job that `torchrun` has described in the environment, unless the program already has."""
        if not alone and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_leave)
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self._device = device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def mean(self, value: Tensor) -> Tensor:
        if self.size > 1:
            value = value / self.size
            dist.all_reduce(value)
        return value

    def agree(self, value: float) -> float:
        """The leader's value. No process passes this call before all have reached it."""
        if self.size == 1:
            return value
        shared = torch.tensor(value if self.leads else 0, dtype=widest_float(self._device), device=self._device)
        dist.all_reduce(shared)
        return float(shared)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [tensor]
        parts = [torch.empty_like(tensor, device=self._device) for _ in range(self.size)]
        dist.all_gather(parts, tensor.to(self._device))
        return [part.to(tensor.device) for part in parts]

    def copy_leader(self, model: nn.Module, others: Iterable[Tensor] = ()) -> None:
        for tensor in (*model.parameters(), *model.buffers(), *others) if self.size > 1 else ():
            dist.broadcast(tensor.data, 0)
