"""A model's loss as a float64 function of one vector of weights, computed without touching the model."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

from pontryagin.control.losses import Loss, resolve_loss
from pontryagin.control.replay import RandomState, device_of


def _double(tensor: Tensor) -> Tensor:
    return tensor.detach().double() if tensor.is_floating_point() else tensor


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
        self._random = RandomState(device_of(model))

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def __call__(self, weights: Tensor) -> Tensor:
        tensors = self.split(weights) | {name: tensor.clone() for name, tensor in self._fixed.items()}
        with self._random.replayed(), sdpa_kernel(SDPBackend.MATH):
            return self._loss(functional_call(self._model, tensors, self._x.clone()), self._y)
