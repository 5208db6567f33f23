"""PyTorch lets a parameter group hold any key, so an option meant for another optimizer would be ignored in silence."""

from typing import Any

import torch

from pontryagin.optim.checks import check_not_negative

# What changes the step in PyTorch's optimizers or in ours. Schedulers and users keep other keys in groups, by right.
_OPTIONS = (
    *("alpha", "amsgrad", "betas", "centered", "dampening", "decoupled_weight_decay", "differentiable", "eps"),
    *("iterations", "lr_decay", "maximiser", "maximize", "momentum", "nesterov", "norm", "perturbation"),
    *("regularizer", "rho"),
)


def check_group(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    """Refuses an option that is switched on in the group, and is not among the optimizer's `defaults`."""
    for name in _OPTIONS:
        if name not in optimizer.defaults and group.get(name):
            remedy = "Negate the loss instead" if name == "maximize" else "Remove it"
            raise ValueError(f"{type(optimizer).__name__} takes no {name}= in a parameter group. {remedy}.")
    check_not_negative(**{name: group.get(name, optimizer.defaults[name]) for name in ("lr", "weight_decay")})
