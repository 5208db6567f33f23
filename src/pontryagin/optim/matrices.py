"""Weights that no plain dense or convolutional module applies, seen as layers all the same."""

from collections import Counter
from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer
from pontryagin.curvature.blocks import DIAGONAL_ABOVE
from pontryagin.optim.checks import biases_and_norms


def _is_matrix(parameter: Tensor) -> bool:
    """Tables are not: one with a leading axis of 1, as for positions, or one with a very long side."""
    if parameter.ndim < 2 or (parameter.ndim > 2 and len(parameter) == 1) or parameter.is_complex():
        return False
    return max(len(parameter), parameter.numel() // len(parameter)) <= DIAGONAL_ABOVE


def _is_gain(vector: Tensor) -> bool:
    """A normalisation's weight, which follows a layer just as a bias does."""
    return not vector.is_meta and bool(vector.min() > 0) and bool(vector.mean() > 0.5)


def other_matrices(
    model: nn.Module, parameters: list[Any], known: Container[Tensor], states: dict[Tensor, dict[str, Any]]
) -> dict[Tensor, AffineLayer]:
    """A model names each weight's bias. Without one, it is the vector that follows the weight and fits it."""
    biases: dict[Tensor, Any] = {}
    left_out = biases_and_norms(model)
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        biases |= {weight: own.get(name.replace("weight", "bias")) for name, weight in own.items()}
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            left_out.add(module.weight)
    layers, claims = {}, Counter(parameter for module in model.modules() for parameter in module.parameters(False))
    for weight, following in zip(parameters, [*parameters[1:], None], strict=True):
        if weight in known or weight in left_out or not _is_matrix(weight):
            continue
        bias: Any = biases.get(weight, following)
        bias = None if claims[bias] > 1 else bias
        if bias is not None and (bias.shape, bias.dtype, bias.device) != (
            weight.shape[:1],
            weight.dtype,
            weight.device,
        ):
            bias = None
        if bias is not None and weight not in biases and not states.get(weight, {}).get("biased", not _is_gain(bias)):
            bias = None
        layers[weight] = AffineLayer(weight, bias, transposed=False, convolution=weight.ndim > 2, groups=1)
    return layers
