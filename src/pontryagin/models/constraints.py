"""How a layer holds the set that its weight is confined to."""

from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer, find_affine_layers, working_dtype
from pontryagin.maximisers.sets import WeightSet
from pontryagin.maximisers.within_set import project
from pontryagin.models.attention import PROJECTED, input_projections

Model = TypeVar("Model", bound=nn.Module)
_NAMES = ("weight", *PROJECTED)
# A module keeps these under its weight's name, with an ending for each.
_SET, _SCALE, _CALIBRATED = "_set", "_scale", "_calibrated"
_HOOKS = "_weight_set_hooks"


class _Listing:
    """Lets an optimizer that was given only the parameters find a constrained layer, or a copy of one."""

    every: ClassVar["WeakSet[_Listing]"] = WeakSet()
    made = 0

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module})

    def __setstate__(self, state: dict[str, nn.Module]) -> None:
        self.module = state["module"]
        self.every.add(self)
        _Listing.made += 1

    def remove(self) -> None:
        self.every.discard(self)


def holder_of(layer: AffineLayer) -> tuple[nn.Module, str]:
    """The module that has the weight, and the weight's name there."""
    return layer.holder or (layer.modules[0], "weight")


def set_of(layer: AffineLayer) -> WeightSet | None:
    if not (layer.modules or layer.holder):
        return None
    owner, name = holder_of(layer)
    found = vars(owner).get(name + _SET)
    return found if isinstance(found, WeightSet) else None


def was_calibrated(layer: AffineLayer) -> bool:
    """Whether it entered its set so as to keep its outputs, which shows that its model is trained."""
    if not set_of(layer):
        return False
    owner, name = holder_of(layer)
    return bool(vars(owner).get(name + _CALIBRATED))


def constrainable_layers(model: nn.Module) -> list[AffineLayer]:
    return find_affine_layers(model) + input_projections(model)


def constrained_layers(model: nn.Module) -> dict[AffineLayer, WeightSet]:
    return {layer: weight_set for layer in constrainable_layers(model) if (weight_set := set_of(layer))}


def constraints_made() -> int:
    """Rises whenever a layer is constrained, or a constrained one is copied."""
    return _Listing.made


def constrained_among(parameters: Iterable[Tensor]) -> list[AffineLayer]:
    owners = {getattr(listing.module, name, None): listing.module for listing in _Listing.every for name in _NAMES}
    held = (parameter for parameter in parameters if parameter in owners)
    return [layer for weight in held for layer in constrained_layers(owners[weight]) if layer.weight is weight]


def stored_scale(layer: AffineLayer) -> Tensor:
    owner, name = holder_of(layer)
    return owner.get_buffer(name + _SCALE)


def scale_of(layer: AffineLayer) -> Tensor:
    """A view of the layer's scales as (groups, outputs, 1)."""
    return stored_scale(layer).view(layer.groups, -1, 1)


def codes_of(layer: AffineLayer, weight_set: WeightSet) -> Tensor:
    """As (groups, outputs, inputs), in the working precision. May be a view of the weight."""
    weights = layer.as_matrices(layer.weight.detach()).to(working_dtype(layer.weight))
    return weight_set.nearest(weights / scale_of(layer)) if weight_set.scaled else weights


@torch.no_grad()
def write_codes(layer: AffineLayer, weight_set: WeightSet, codes: Tensor) -> None:
    codes = codes.to(layer.weight.dtype)
    layer.weight.copy_(layer.as_weight(codes * scale_of(layer) if weight_set.scaled else codes))


def codes_in(weight_set: WeightSet, weights: Tensor, scale: Tensor | None) -> Tensor | None:
    """The codes, in the weights' own precision, that give exactly these weights. None if they are not in the set."""
    wanted = weights.to(working_dtype(weights))
    codes = weight_set.nearest(wanted if scale is None else wanted / scale).to(weights.dtype)
    exact = torch.equal(codes if scale is None else codes * scale, weights)
    return codes if exact and codes.count_nonzero() <= weight_set.most_nonzero(codes.numel()) else None


def _before_load(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in _NAMES:
        if hasattr(module, name + _SCALE):
            state.setdefault(prefix + name + _SCALE, module.get_buffer(name + _SCALE))


def _after_load(module: nn.Module, _: Any) -> None:
    """Loading float weights into a constrained layer is the same as constraining it after loading them."""
    for layer, weight_set in constrained_layers(module).items():
        scale = scale_of(layer) if weight_set.scaled else None
        if codes_in(weight_set, layer.as_matrices(layer.weight.detach()), scale) is None:
            confine(layer, weight_set)


@torch.inference_mode(False)  # Or the scales could never be trained.
def attach(layer: AffineLayer, weight_set: WeightSet, scale: Tensor | None, calibrated: bool = False) -> None:
    """Record the set and its scales on the layer, so that they travel with copies of the model."""
    owner, name = holder_of(layer)
    if _HOOKS not in vars(owner):
        hooks = (
            owner.register_load_state_dict_pre_hook(_before_load),
            owner.register_load_state_dict_post_hook(_after_load),
            _Listing(owner),
        )
        vars(owner)[_HOOKS] = hooks
    elif hasattr(owner, name + _SCALE):
        delattr(owner, name + _SCALE)
    _Listing.made += 1
    vars(owner).update({name + _SET: weight_set, name + _CALIBRATED: calibrated})
    if scale is not None:
        owner.register_buffer(name + _SCALE, scale.detach().flatten().to(layer.weight, copy=True))


def set_free(layer: AffineLayer) -> None:
    if weight_set := set_of(layer):
        owner, name = holder_of(layer)
        for ending in (_SET, _SCALE) if weight_set.scaled else (_SET,):
            delattr(owner, name + ending)
        vars(owner).pop(name + _CALIBRATED, None)
        if not any(other + _SET in vars(owner) for other in _NAMES):
            for hook in vars(owner).pop(_HOOKS):
                hook.remove()


def confine(layer: AffineLayer, weight_set: WeightSet) -> None:
    """Attach the set, and move the weight to a near point of it."""
    codes, scale = project(weight_set, layer.as_matrices(layer.weight.detach()).to(working_dtype(layer.weight)))
    attach(layer, weight_set, scale)
    write_codes(layer, weight_set, codes)
