"""A model's loss as a float64 function of one vector of weights, computed without touching the model."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from pontryagin.control.kernels import differentiable_kernels
from pontryagin.control.losses import Loss, resolve_loss
from pontryagin.control.replay import RandomState, device_of
from pontryagin.control.tensors import in_float64, map_leaves, widest_float


def _double(tensor: Tensor) -> Tensor:
    """Whole numbers stay whole, and go to the device that the others go to."""
    if tensor.is_floating_point():
        return in_float64(tensor)
    return tensor if widest_float(tensor.device) == torch.float64 else tensor.cpu()


class _OnTheCPU(TorchFunctionMode):
    """Brings along what the model and the loss keep on a device with no float64 besides weights and buffers."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def brought(value: Any) -> Any:
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return _double(value) if isinstance(value, Tensor) and not value.is_cpu else value

        return function(*map_leaves(brought, arguments), **map_leaves(brought, keywords or {}))


class FlatLoss:
    """The model keeps its mode. In training mode every evaluation draws the same dropout masks."""

    def __init__(self, model: nn.Module, x: Tensor, y: Tensor, loss: str | Loss) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not trained:
            raise ValueError("The model has no parameter that requires a gradient.")
        self.shapes = {name: parameter.shape for name, parameter in trained.items()}
        self.weights = torch.cat([_double(parameter).flatten() for parameter in trained.values()])
        self._fixed = {
            k: _double(t) for k, t in (*model.named_parameters(), *model.named_buffers()) if k not in trained
        }
        self._model, self._x, self._y, self._loss = model, _double(x), _double(y), resolve_loss(loss)
        self._random, self._moved = RandomState(device_of(model)), self.weights.device != device_of(model)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def __call__(self, weights: Tensor) -> Tensor:
        tensors = self.split(weights) | {name: tensor.clone() for name, tensor in self._fixed.items()}
        with (
            self._random.replayed(),
            differentiable_kernels(self._model),
            _OnTheCPU() if self._moved else nullcontext(),
        ):
            return self._loss(functional_call(self._model, tensors, self._x.clone()), self._y)
