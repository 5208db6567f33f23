"""Tells weights that have been trained from those drawn at random, since fine-tuning needs other steps.

A classifier's energy has a ceiling, so the step control cannot see the harm that long steps do to a trained one.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pontryagin.control.joining import together

_TRAINED_PACE = 0.1
_BATCH_NORMED_PACE = 0.25  # BatchNorm undoes the drift of its inputs, so such a model bears longer steps.
_ADAPTER_PACE = 0.5
_NEW_PACE = 10.0  # Counts for a head only: the prediction is then all to learn, and trained layers may move it far.
_LEAST_ENTRIES = 2**14  # Smaller matrices have no say in whether the model is trained.
_ROWS = 128
_LEAST_EXCESS, _DEVIATIONS = 0.25, 4.0
Judge = Callable[[list[Tensor]], dict[Tensor, bool]]


def _looks_trained(weight: Tensor) -> Tensor:
    """Whether its rows are more alike than independent ones: trained, their mean squared cosine is 1.5 to 200 times."""
    rows = weight.detach()[:: -(-len(weight) // _ROWS)].flatten(1).float()
    rows, pairs = F.normalize(rows - rows.mean(1, keepdim=True)), len(rows) * (len(rows) - 1)
    likeness = (rows @ rows.T).fill_diagonal_(0).square().sum() * ((rows.shape[1] - 1) / pairs)
    return likeness > 1 + _LEAST_EXCESS + _DEVIATIONS * 2 / pairs**0.5


def _can_be_judged(weight: Tensor) -> bool:
    """A real matrix with two rows or more, and not one that is frozen in a sparse or quantised form."""
    readable = weight.requires_grad or (type(weight) in (Tensor, nn.Parameter) and weight.dtype.itemsize > 1)
    plain = readable and weight.layout == torch.strided and weight.is_floating_point() and not weight.is_meta
    return plain and weight.ndim > 1 and len(weight) > 1 and weight.numel() > 0


def _each(weights: list[Tensor], test: Callable[[Tensor], Tensor]) -> dict[Tensor, bool]:
    return dict(zip(weights, together([*map(test, weights)]).tolist() if weights else [], strict=True))


def trained_among(weights: list[Tensor]) -> dict[Tensor, bool]:
    return _each([*filter(_can_be_judged, weights)], _looks_trained)


def is_trained(pace: float) -> bool:
    return pace <= _BATCH_NORMED_PACE


def pace_as_head(pace: float) -> float:
    """No BatchNorm shields the prediction from a trained head's moves."""
    return _TRAINED_PACE if is_trained(pace) else pace


def _mostly_trained(weights: list[Tensor], trained: dict[Tensor, bool]) -> bool:
    return sum(weight.numel() * (1 if trained[weight] else -1) for weight in weights if weight in trained) > 0


def paces(
    joining: list[Tensor], listed: list[Tensor], model: nn.Module, judge: Judge, calibrated: bool
) -> dict[Tensor, float]:
    """What multiplies each joining weight's reach: 1, unless the bulk of the weights look trained.

    Those that count are the ones `listed` for the optimizer, and the model's frozen ones.
    """
    norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    slow = _BATCH_NORMED_PACE if any(norm.training for norm in norms) else _TRAINED_PACE
    if calibrated:  # `constrain` has kept its outputs, so it is trained, however small or coarse its weights are.
        return dict.fromkeys(joining, slow)
    frozen = (weight for weight in model.parameters() if not (weight.requires_grad or nn.parameter.is_lazy(weight)))
    weights = list(dict.fromkeys([*listed, *frozen]))
    large = [weight for weight in weights if weight.numel() >= _LEAST_ENTRIES]
    trained = judge(weights if joining and large else [])
    if _mostly_trained([weight for weight in large if weight.requires_grad], trained):
        return {weight: slow if trained.get(weight, weight.ndim != 2) else _NEW_PACE for weight in joining}
    # Beside frozen weights, a matrix of zeros is an adapter's: the prediction starts out good, unlike a new head's.
    matrices = [weight for weight in joining if weight.ndim > 1] if _mostly_trained(large, trained) else []
    filled = _each(matrices, torch.any)
    return {weight: 1.0 if filled.get(weight, True) else _ADAPTER_PACE for weight in joining}
