"""Matching a network's features to the scale on which its residual varies, before any step.

A new network is close to linear, and steps take long to grow the features of a solution with many waves. Scaling the
layers that read the inputs gives them at once. The scale follows the one with the greatest evidence (MacKay 1992),
under which the linearised network is likeliest to have made the residual.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pontryagin.control.replay import RandomState
from pontryagin.control.terms import Terms
from pontryagin.control.unknowns import Unknowns
from pontryagin.curvature.damped import DampedSystem
from pontryagin.curvature.linearised import Weighting
from pontryagin.errors import InputError
from pontryagin.optim.coupled_emsa import CoupledEMSA

_GAINS = (1, 2, 4, 8, 16)
_MOST_GAIN = 4  # Steps soon sharpen features further, but are slow to smooth those that began too rough.
_NOISES = (1e-3, 1e-4, 1e-5)  # As shares of the trace of JᵀJ
_MOST_ROWS = 256
# In log likelihood for each row:
_LEAST_ADVANTAGE = 0.1  # over the network as it came
_COST_OF_DISTANCE = 0.2  # of each factor e by which ‖r‖ exceeds ‖J‖. It decides where no scale explains the residual.


def _input_weights(unknowns: Unknowns) -> list[Tensor]:
    """Those of the dense layers that cannot follow the one before them, if any, and that a later one can follow."""
    found: dict[Tensor, None] = {}
    for network in unknowns.networks:
        layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
        for number, layer in enumerate(layers):
            begins = not number or layers[number - 1].out_features != layer.in_features
            hidden = any(later.in_features == layer.out_features for later in layers[number + 1 :])
            if begins and hidden and type(layer) is nn.Linear and layer.weight.requires_grad:
                found |= dict.fromkeys(parameter for parameter in layer.parameters() if parameter.requires_grad)
    return list(found)


def _surprise(optimizer: CoupledEMSA, batch: Callable[[], Terms], name: str) -> float:
    try:
        term = batch()[name]
        rows = max(1, min(_MOST_ROWS, optimizer.most_rows) // term.shape[1])
        problem = optimizer.linearise({"": term[:: math.ceil(len(term) / rows)]}, Weighting())
    except (InputError, torch.linalg.LinAlgError):  # It overflows.
        return math.inf
    if problem.sample is not None:
        return math.inf
    system, found = DampedSystem(problem.jacobian), []
    for noise in _NOISES:
        system.factorise(noise)
        found.append(system.surprise(problem.residual))
    distance = problem.residual.norm().clamp_min(1).log()
    surprise = torch.stack(found).min() - problem.row_scales.log().mean() + _COST_OF_DISTANCE * distance
    return float(surprise.nan_to_num(math.inf, math.inf, math.inf))


def sharpen(optimizer: CoupledEMSA, batch: Callable[[], Terms]) -> None:
    """Scales the input layers for the term that is farthest out of reach."""
    unknowns, random = optimizer.unknowns, RandomState(optimizer.unknowns.device)
    if not (weights := _input_weights(unknowns)):
        return
    parts = optimizer.linearise(terms := batch()).residual.split([term.numel() for term in terms.values()])
    farthest, start = list(terms)[int(torch.stack([part.norm() for part in parts]).argmax())], unknowns.vector()

    @torch.no_grad()
    def scale(gain: float) -> None:
        unknowns.place(start)
        for weight in weights:
            weight.mul_(gain)

    surprises = {}
    for gain in _GAINS:
        scale(gain)
        with random.replayed():
            surprises[gain] = _surprise(optimizer, batch, farthest) + (_LEAST_ADVANTAGE if gain > 1 else 0)
    scale(min(_MOST_GAIN, min(surprises, key=surprises.__getitem__)))
