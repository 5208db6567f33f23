"""Weights that no plain dense or convolutional module applies, seen as layers all the same."""

from collections import Counter
from collections.abc import Container
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from pontryagin.control.layers import AffineLayer, is_table
from pontryagin.optim.checks import biases_and_norms


def _is_matrix(parameter: Tensor) -> bool:
    """A table with a leading axis of 1, as for positions, is not."""
    return parameter.ndim == 2 or (parameter.ndim > 2 and len(parameter) > 1)


def _is_gain(vector: Tensor) -> bool:
    """A normalisation's weight, which follows a layer just as a bias does."""
    return not vector.is_meta and bool(vector.min() > 0) and bool(vector.mean() > 0.5)


def _suits(bias: Tensor, weight: Tensor) -> bool:
    alike = (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], weight.dtype, weight.device)
    return alike and not weight.is_complex()


def other_matrices(
    model: nn.Module, parameters: list[Any], known: Container[Tensor], states: dict[Tensor, dict[str, Any]]
) -> dict[Tensor, AffineLayer]:
    """A model names each weight's bias. Without one, it is the vector that follows the weight and fits it.

    Filters are cut after their first axis. Any other weight with more than two, such as a stack of matrices or a
    Fourier layer's, is cut after its second.
    """
    pairs = [pair for pair in zip_longest(parameters, parameters[1:]) if pair[0] not in known and _is_matrix(pair[0])]
    if not pairs:  # As is usual, and then the model need not be read.
        return {}
    owners: dict[Tensor, nn.Module] = {}
    biases: dict[Tensor, Any] = {}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        owners |= dict.fromkeys(own.values(), module)
        biases |= {weight: own.get(name.replace("weight", "bias")) for name, weight in own.items()}
    left_out, tables = biases_and_norms(model), {module.weight for module in model.modules() if is_table(module)}
    layers, claims = {}, Counter(parameter for module in model.modules() for parameter in module.parameters(False))
    for weight, following in pairs:
        if weight in left_out:
            continue
        bias: Any = biases.get(weight, following)
        carried = bias is not None and claims[bias] <= 1 and _suits(bias, weight)
        if not (carried and (weight in biases or states.get(weight, {}).get("biased", not _is_gain(bias)))):
            bias = None
        owner = owners.get(weight)
        filters = bias is not None or owner is None or isinstance(owner, ParametrizationList | nn.modules.conv._ConvNd)
        axes = 1 if filters or weight.ndim == 2 else 2
        layers[weight] = AffineLayer(weight, bias, False, weight.ndim > 2, 1, table=weight in tables, output_axes=axes)
    return layers
