"""Confining the weights of an existing model's layers to sets."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer, find_affine_layers, working_dtype
from pontryagin.maximisers.sets import WeightSet
from pontryagin.maximisers.within_set import project

Model = TypeVar("Model", bound=nn.Module)
SCALE = "weight_scale"
_SET, _HOOKS = "weight_set", "_weight_set_hooks"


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


def set_of(layer: AffineLayer) -> WeightSet | None:
    found = vars(layer.modules[0]).get(_SET) if layer.modules else None
    return found if isinstance(found, WeightSet) else None


def constrained_layers(model: nn.Module) -> dict[AffineLayer, WeightSet]:
    return {layer: weight_set for layer in find_affine_layers(model) if (weight_set := set_of(layer))}


def constraints_made() -> int:
    """Rises whenever a layer is constrained, or a constrained one is copied."""
    return _Listing.made


def constrained_among(parameters: Iterable[Tensor]) -> list[AffineLayer]:
    owners = {listing.module.weight: listing.module for listing in _Listing.every if hasattr(listing.module, "weight")}
    return [layer for parameter in parameters if parameter in owners for layer in constrained_layers(owners[parameter])]


def scale_of(layer: AffineLayer) -> Tensor:
    """A view of the layer's scales as (groups, outputs, 1)."""
    return layer.modules[0].get_buffer(SCALE).view(layer.groups, -1, 1)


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
    if hasattr(module, SCALE):
        state.setdefault(prefix + SCALE, module.get_buffer(SCALE))


def _after_load(module: nn.Module, _: Any) -> None:
    """Loading float weights into a constrained layer is the same as constraining it after loading them."""
    for layer, weight_set in constrained_layers(module).items():
        scale = scale_of(layer) if weight_set.scaled else None
        if codes_in(weight_set, layer.as_matrices(layer.weight.detach()), scale) is None:
            confine(layer, weight_set)


def attach(layer: AffineLayer, weight_set: WeightSet, scale: Tensor | None) -> None:
    """Record the set and its scales on the layer, so that they travel with copies of the model."""
    owner = layer.modules[0]
    if not set_of(layer):
        hooks = (
            owner.register_load_state_dict_pre_hook(_before_load),
            owner.register_load_state_dict_post_hook(_after_load),
            _Listing(owner),
        )
        vars(owner)[_HOOKS] = hooks
    elif hasattr(owner, SCALE):
        delattr(owner, SCALE)
    vars(owner)[_SET] = weight_set
    if scale is not None:
        owner.register_buffer(SCALE, scale.flatten().to(layer.weight, copy=True))


def _set_free(layer: AffineLayer) -> None:
    if weight_set := set_of(layer):
        owner = layer.modules[0]
        for hook in vars(owner).pop(_HOOKS):
            hook.remove()
        for name in (_SET, SCALE) if weight_set.scaled else (_SET,):
            delattr(owner, name)


def confine(layer: AffineLayer, weight_set: WeightSet) -> None:
    """Attach the set, and move the weight to a near point of it."""
    codes, scale = project(weight_set, layer.as_matrices(layer.weight.detach()).to(working_dtype(layer.weight)))
    attach(layer, weight_set, scale)
    write_codes(layer, weight_set, codes)


def _check_set(weight_set: WeightSet) -> None:
    if not isinstance(weight_set, WeightSet):
        raise TypeError(f"{weight_set!r} is not a set of weights. Give one such as pt.Binary(), with its brackets.")
    probe = torch.arange(-32.0, 32.0).pow(3).div(1000).view(4, 16)
    if not torch.equal(weight_set.nearest(probe).T, weight_set.nearest(probe.T.contiguous())):
        raise ValueError(f"{weight_set!r} must treat each entry on its own, since the solve regroups them.")
    if weight_set.sparsity and weight_set.nearest(0 * probe).any():
        raise ValueError(f"{weight_set!r} has a sparsity, so it must hold 0.")


def _check_room(layer: AffineLayer, weight_set: WeightSet) -> None:
    if not weight_set.most_nonzero(entries := layer.weight.numel()):
        raise ValueError(f"{weight_set!r} would zero all {entries} weights of {layer.modules[0]}. Lower the sparsity.")


def constrain(model: Model, sets: Mapping[str, WeightSet | None]) -> Model:
    """Confine dense and convolutional weights to sets, in place, and return the model. `FastEMSA` keeps them there.

    Each key is a shell pattern, such as "blocks.*", for the name of a layer, of its weight, or of a module that holds
    it. A later pattern overrides an earlier one, and None leaves a layer free. Biases are always free.
    """
    if not isinstance(sets, Mapping):
        raise TypeError('Give patterns with their sets, as in constrain(model, {"*": pt.Binary()}).')
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy parameters: run one batch through it before constrain.")
    layers: dict[Tensor, AffineLayer] = {layer.weight: layer for layer in find_affine_layers(model)}
    named = {name: layers[p] for name, p in model.named_parameters(remove_duplicate=False) if p in layers}
    chosen: dict[AffineLayer, WeightSet | None] = {}
    for pattern, weight_set in sets.items():
        if weight_set is not None:
            _check_set(weight_set)
        matched = [
            layer
            for name, layer in named.items()
            if any(fnmatchcase(holder, pattern) for holder in accumulate(name.split("."), "{}.{}".format))
        ]
        if not matched:
            names = [name.removesuffix(".weight") for name in named]
            known = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
            raise ValueError(
                f"{pattern!r} matches no dense or convolutional layer with a weight of its own. The model has "
                f"{known or 'none'}."
            )
        chosen |= dict.fromkeys(matched, weight_set)
    for layer, weight_set in chosen.items():
        if weight_set:
            _check_room(layer, weight_set)
    for layer, weight_set in chosen.items():
        if weight_set:
            confine(layer, weight_set)
        else:
            _set_free(layer)
    return model
