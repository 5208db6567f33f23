"""The input projections of `nn.MultiheadAttention`: dense layers that are no modules."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer

_ARGUMENTS = ("query", "key", "value")
# What each weight projects. The packed one has a third of its rows for each.
PROJECTED = {"in_proj_weight": _ARGUMENTS} | {f"{name[0]}_proj_weight": (name,) for name in _ARGUMENTS}


def is_attention(module: nn.Module) -> bool:
    """A subclass with its own forward may do anything with the weights."""
    return isinstance(module, nn.MultiheadAttention) and module.__class__.forward is nn.MultiheadAttention.forward


def input_projections(model: nn.Module) -> list[AffineLayer]:
    """Less those that another module also owns. Separate projections share one bias, so it belongs to none of them."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    layers = []
    for module in filter(is_attention, model.modules()):
        own = {name: p for name, p in module.named_parameters(recurse=False) if owners[p] == 1}
        for name in filter(own.__contains__, PROJECTED):
            bias = own.get(name.replace("weight", "bias"))
            layers.append(AffineLayer(own[name], bias, False, False, 1, holder=(module, name)))
    return layers


def projected_by(weight_name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Tensor]:
    """The inputs that the weight multiplies, in a call of its attention."""
    given = dict(zip(_ARGUMENTS, arguments, strict=False)) | keywords
    return [given[name] for name in PROJECTED[weight_name]]
