"""A DeepXDE model as a problem for `solve`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.errors import InputError


def from_deepxde(model: Any, variables: Tensor | Iterable[Tensor] | None = None) -> dict[str, Any]:
    """The arguments of `solve` for a DeepXDE problem: `pt.solve(**pt.from_deepxde(model))`.

    Conditions keep DeepXDE's points, and the equations get fresh ones from its geometry.

    Args:
        model: A `deepxde.Model` of a `PDE` or a `TimePDE`, on the PyTorch back end. It need not be compiled.
        variables: The unknown coefficients. By default, the `external_trainable_variables` that it was compiled with.
    """
    import deepxde

    data, network = getattr(model, "data", None), getattr(model, "net", None)
    if type(data) not in (deepxde.data.PDE, deepxde.data.TimePDE) or not isinstance(network, nn.Module):
        raise InputError("from_deepxde takes a deepxde.Model of a PDE or a TimePDE, with DDE_BACKEND=pytorch.")
    if deepxde.config.autodiff != "reverse":
        raise InputError('from_deepxde needs deepxde.config.set_default_autodiff("reverse"), which is the default.')
    if any(getattr(condition, "batch_size", None) for condition in model.data.bcs):
        raise InputError("Only one batch of a condition would be fitted. Remove its batch_size: solve picks the rows.")
    conditions = [f"{type(condition).__name__} {number}" for number, condition in enumerate(model.data.bcs)]

    def residuals(points: Tensor) -> dict[str, Tensor]:
        inputs = torch.cat([torch.as_tensor(model.data.train_x_bc).to(points), points])
        if model.data.auxiliary_var_fn:
            known = model.data.auxiliary_var_fn(inputs.detach().cpu().numpy())
            model.net.auxiliary_vars = torch.as_tensor(known).to(points)
        try:
            errors = model.data.losses(None, model.net(inputs), lambda _, error: error, inputs, model)
        finally:
            deepxde.grad.clear()
        equations = [f"equation {number}" for number in range(len(errors) - len(conditions))]
        return dict(zip(equations + conditions, errors, strict=True))

    unknowns = model.external_trainable_variables if variables is None else variables
    unknowns = [unknowns] if isinstance(unknowns, Tensor) else unknowns
    named = {"net": network} | {f"variable {number}": variable for number, variable in enumerate(unknowns)}
    return {"model": named, "residuals": residuals, "points": model.data.geom.random_points}
