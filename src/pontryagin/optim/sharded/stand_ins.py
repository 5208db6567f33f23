"""The rules never see a shard. They work on plain stand-ins, which hold no memory between steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from pontryagin.models.constraints import constrained_among

Place = tuple[nn.Module, str, Tensor]  # A module, its name for a parameter, and that parameter's stand-in


def _check(model: nn.Module, parameters: list[Any]) -> None:
    by_fsdp2 = not list(model.parameters()) or any(isinstance(module, FSDPModule) for module in model.modules())
    if not (by_fsdp2 and all(isinstance(parameter, DTensor) for parameter in parameters)):
        raise ValueError(
            "FastEMSA takes a sharded model only if FSDP2's fully_shard has sharded every parameter, and not under "
            "FSDP1 or tensor parallelism. Shard the root too, and build the optimizer before the first forward pass."
        )
    mesh = parameters[0].device_mesh
    if any(p.device_mesh != mesh or list(map(type, p.placements)) != [Shard] for p in parameters):
        raise ValueError("Under FSDP, FastEMSA needs all parameters on one mesh of one dimension.")
    if any(p.device.type != mesh.device_type or p.is_complex() for p in parameters):
        raise ValueError("Under FSDP, FastEMSA needs real parameters on the mesh's device, with no offloading.")
    if constrained_among(parameters):
        raise ValueError("FastEMSA cannot keep weights in their sets under FSDP. Use DDP.")


def hollow(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


class StandIns:
    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        _check(model, parameters)
        self.model = model
        self.sharded: dict[Tensor, Any] = {}  # By stand-in
        self._wholes: dict[Tensor, Tensor] = {}
        self.places: list[Place] = [
            (module, name, self.of(parameter))
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if isinstance(parameter, DTensor)
        ]

    def of(self, parameter: Tensor) -> Tensor:
        if parameter not in self._wholes:
            whole = self._wholes[parameter] = nn.Parameter(hollow(parameter), parameter.requires_grad)
            self.sharded[whole] = parameter
        return self._wholes[parameter]

    @contextmanager
    def placed(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Within it, the model, the groups and the state hold the stand-ins."""
        lists = [group["params"] for group in optimizer.param_groups]
        if not all(parameter in self._wholes for own in lists for parameter in own):
            _check(self.model, [parameter for own in lists for parameter in own])

        def swap(other: Any, placed: list[Any]) -> None:
            for own in lists:
                own[:] = map(other, own)
            for parameter in list(optimizer.state):
                optimizer.state[other(parameter)] = optimizer.state.pop(parameter)
            for (module, name, _), parameter in zip(self.places, placed, strict=True):
                module._parameters[name] = parameter

        before = [module._parameters[name] for module, name, _ in self.places]
        swap(self.of, [whole for _, _, whole in self.places])
        for whole, parameter in self.sharded.items():
            whole.requires_grad_(parameter.requires_grad)
        try:
            yield
        finally:
            swap(self.sharded.get, before)
