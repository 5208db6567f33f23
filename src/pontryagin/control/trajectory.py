"""One sweep through a model, for reading."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.losses import Loss, resolve_loss
from pontryagin.control.replay import undisturbed
from pontryagin.control.stages import Stages, find_stages, names_of
from pontryagin.control.tensors import takes_arrays


@dataclass
class Trajectory:
    """For N stages: x[0..N], p[0..N] and H[0..N−1]. Whole-number states, such as tokens, have costates of zero."""

    names: list[str]
    states: list[Tensor]
    costates: list[Tensor]
    hamiltonians: Tensor
    loss: float


@takes_arrays
def trajectory(model: nn.Module, x: Tensor, y: Tensor, loss: str | Loss = "mse", stages: Stages = None) -> Trajectory:
    """Sweep states forward and costates backward. The model, its gradients and its buffers stay as they were.

    Costates are per sample: p[n] = −B · ∂loss/∂x[n] for a batch of B. H[n] is the mean of p[n+1] · x[n+1].
    """
    modules = find_stages(model, stages)
    ran: list[nn.Module] = []
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []

    def keep(tensor: Any, into: list[Tensor]) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ValueError("A stage must take a tensor as its first argument, and return one tensor.")
        if tensor.is_floating_point() and not tensor.requires_grad:
            tensor = tensor.detach().clone().requires_grad_()
        into.append(tensor)
        return tensor.clone()  # A later in-place operation must not change what is kept.

    def before(module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        ran.append(module)
        return (keep(arguments[0] if arguments else None, inputs), *arguments[1:])

    after: Callable[..., Tensor] = lambda _, __, output: keep(output, outputs)  # noqa: E731
    with ExitStack() as hooks, undisturbed(model), torch.enable_grad():
        for module in set(modules):
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        value = resolve_loss(loss)(model(x), y)
        if not ran:
            raise ValueError("None of the stages ran in the model's forward pass.")
        tracked = [tensor for tensor in inputs + outputs if tensor.requires_grad]
        gradients = dict(zip(tracked, torch.autograd.grad(value, tracked, materialize_grads=True), strict=True))

    def costate(state: Tensor) -> Tensor:
        return -len(x) * gradients[state] if state in gradients else torch.zeros_like(state)

    states = [*inputs, outputs[-1]]
    hamiltonians = torch.stack([(costate(output) * output.detach()).sum() / len(x) for output in outputs])
    costates = [costate(state) for state in states]
    return Trajectory(names_of(model, ran), [state.detach() for state in states], costates, hamiltonians, value.item())
