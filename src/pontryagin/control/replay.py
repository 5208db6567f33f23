"""Running a model again without side effects."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class RandomState:
    """A snapshot of the global generators that code on `device` draws from."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.states = [torch.get_rng_state()]
        if device.type != "cpu":
            self.states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(self.states[1], self.device)

    def adopt(self, states: list[Tensor]) -> None:
        """Take up those of a saved snapshot's states that fit, which after a change of device is the CPU's alone."""
        for number, (own, saved) in enumerate(zip(self.states, states, strict=False)):
            self.states[number] = saved if saved.shape == own.shape else own

    def is_current(self) -> bool:
        return all(map(torch.equal, self.states, RandomState(self.device).states))

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Inside, random draws repeat those that followed the snapshot. Outside, nothing was drawn."""
        now = RandomState(self.device)
        self.restore()
        try:
            yield
        finally:
            now.restore()


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Afterwards the model's buffers and training modes, and the random generators, are as they were."""
    modes = {module: module.training for module in model.modules()}
    buffers: dict[Tensor, Tensor] = {buffer: buffer.clone() for buffer in model.buffers()}
    try:
        with RandomState(device_of(model)).replayed():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for buffer, saved in buffers.items():
            buffer.data.copy_(saved)  # Through .data, so that a graph that saved the buffer stays valid.


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with undisturbed(model):
        model.eval()
        yield
