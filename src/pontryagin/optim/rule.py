"""What FastEMSA asks of each update rule, and the storage that lets one rule step many weights at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.joining import padded_to
from pontryagin.control.layers import AffineLayer
from pontryagin.curvature.moments import Moments, Wanted
from pontryagin.optim.step_control import Stride

Group = dict[str, Any]
State = dict[str, Any]
Gradients = Callable[[Tensor], Tensor]  # Gives a parameter's gradient, which the caller must leave as it is
# The state of a bias that moves with its weight: `torch.distributed.checkpoint` wants one.
FOLDED_BIAS = {"carried": 1}


def dense_gradient(parameter: Tensor) -> Tensor:
    """It may be `.grad` itself."""
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense().resolve_conj()


class Rule(ABC):
    """Owns some weights of one group, and their states."""

    def __init__(self, weights: list[Tensor], states: list[State], group: Group) -> None:
        self.weights, self.states, self.group = weights, states, group
        self._shared: list[tuple[str, Tensor]] = []

    def _stack(self, name: str, dtype: torch.dtype, by_columns: bool = False) -> Tensor:
        """One tensor for all the states' entries of this name, which become views of it. Zeros pad the smaller."""
        entries = [state[name].to(self.weights[0].device, dtype) for state in self.states]
        shape = [max(sizes) for sizes in zip(*(entry.shape for entry in entries), strict=True)]
        stacked = torch.stack([padded_to(shape, entry) for entry in entries]).contiguous()
        stacked = stacked.mT.contiguous().mT if by_columns else stacked
        for state, part in zip(self.states, stacked.unbind(), strict=True):
            state[name] = part[tuple(map(slice, state[name].shape))]
        self._shared.append((name, self.states[0][name]))
        return stacked

    def owns(self, states: dict[Tensor, State]) -> bool:
        """False once something else, such as a trainer that moves state between devices, has replaced its tensors."""
        kept = all(map(is_, map(states.get, self.weights), self.states))
        return kept and all(self.states[0].get(name) is view for name, view in self._shared)

    def release(self) -> None:
        """Give each state its own tensors, so that a weight that rests does not hold the whole stack in memory."""
        for state in self.states:
            state.update({name: state[name].clone() for name, _ in self._shared if name in state})

    @property
    def unmeasured(self) -> bool:
        """Whether it needs moments, and has yet to meet a sampled step."""
        return False

    def sides(self) -> Wanted:
        """The factors that rows are to be measured for."""
        return {}

    @abstractmethod
    def gather(self, gradient_of: Gradients) -> Tensor:
        """Take in the gradient and change no state. Gives sums of its magnitudes, as a vector."""

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:  # noqa: B027
        """On a sampled step, average in the moments of the layers that the recorder saw."""

    @abstractmethod
    def move(self, stride: Stride, share: float, head: AffineLayer | None) -> None:
        """Take `share` of a step along the gradient that was gathered. With a `head`, the other layers may shrink."""
