"""`constrain`: which layers go into which sets."""

import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.compression.calibration import calibrate
from pontryagin.control.layers import AffineLayer
from pontryagin.maximisers.sets import WeightSet
from pontryagin.models.constraints import Model, confine, constrainable_layers, holder_of, set_free
from pontryagin.optim.checks import check_weights_at_hand

_LISTED = 8


def _listed(names: list[str]) -> str:
    shown = ", ".join(name.removesuffix(".weight") for name in names[:_LISTED])
    return shown + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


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
        owner = holder_of(layer)[0]
        raise ValueError(f"{weight_set!r} would zero all {entries} weights of {owner}. Lower the sparsity.")


def _named_layers(model: nn.Module) -> dict[str, AffineLayer]:
    layers: dict[Tensor, AffineLayer] = {layer.weight: layer for layer in constrainable_layers(model)}
    return {name: layers[p] for name, p in model.named_parameters(remove_duplicate=False) if p in layers}


def _matching(pattern: str, named: dict[str, AffineLayer]) -> list[AffineLayer]:
    matched = [
        layer
        for name, layer in named.items()
        if any(fnmatchcase(holder, pattern) for holder in accumulate(name.split("."), "{}.{}".format))
    ]
    if not matched:
        raise ValueError(
            f"{pattern!r} matches no dense, convolutional or attention layer with a weight of its own. The model "
            f"has {_listed(list(named)) or 'none'}."
        )
    return matched


def constrain(model: Model, sets: Mapping[str, WeightSet | None], *, data: Any = None) -> Model:
    """Confine dense, convolutional and attention weights to sets, in place. `FastEMSA` keeps them there.

    Args:
        model: The network, which is returned. After an error it is as it was.
        sets: Each key is a shell pattern, such as "blocks.*", for the name of a layer, of its weight, or of a module
            that holds it. A later pattern overrides an earlier one, and None leaves a layer free. Biases are free.
        data: Typical inputs for a trained model: one batch, or a list, DataLoader or iterator of batches. Each layer
            in turn then takes the weights in its set, and the bias, that best keep its outputs. Labels are not used.
            Without data, each weight moves to a near point of its set.
    """
    if not isinstance(sets, Mapping):
        raise TypeError('Give patterns with their sets, as in constrain(model, {"*": pt.Binary()}).')
    check_weights_at_hand(model, "constrain")
    named = _named_layers(model)
    chosen: dict[AffineLayer, WeightSet | None] = {}
    for pattern, weight_set in sets.items():
        if weight_set is not None:
            _check_set(weight_set)
        chosen |= dict.fromkeys(_matching(pattern, named), weight_set)
    confined = {layer: weight_set for layer, weight_set in chosen.items() if weight_set}
    for layer, weight_set in confined.items():
        _check_room(layer, weight_set)
    solved = {} if data is None else calibrate(model, confined, data)
    unseen = [name for name, layer in named.items() if layer in confined and layer not in solved]
    if data is not None and unseen:
        warnings.warn(f"The data did not reach {_listed(unseen)}, so those weights are only rounded.", stacklevel=2)
    for layer in chosen:
        if layer in solved:
            solved[layer].commit()
        elif layer in confined:
            confine(layer, confined[layer])
        else:
            set_free(layer)
    return model
