"""The rule for parameters without moments: Adam's (Kingma and Ba 2015), with no absolute epsilon."""

from enum import Enum

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer, as_real, working_dtype
from pontryagin.curvature.factor import SQUARE_DECAY, tiny, update_root_mean_square
from pontryagin.optim.rule import Gradients, Group, Rule, State
from pontryagin.optim.step_control import Stride

_SHARE_OF_RADIUS = 0.3
_SHARE_OF_SIZE = 2.0
_BOOST_BESIDE_SETS, _SQUARE_DECAY_BESIDE_SETS = 5.0, 0.9
_COEFFICIENT_SHARE = 1.1  # Of `lr`
_COEFFICIENT_SQUARE_DECAY = 0.95
_ENOUGH_TRUST = 1 / 8  # For a coefficient's full pace
_NOISE_FLOOR = 1e-6
_BY_CHANCE, _STEADY_BOOST = 0.08, 5.0  # The mean squared move that noise gives, and the most that more of it earns


class Role(Enum):
    WEIGHT = "not a matrix that the closed form suits"
    VECTOR = "a bias, a gain or another vector"
    BESIDE_SETS = "a vector that makes up for what constrained weights cannot do"
    COEFFICIENT = "a bare coefficient"


def new_diagonal_state(parameter: Tensor, pace: float = 1.0) -> State:
    zeros = as_real(torch.zeros_like(parameter, dtype=working_dtype(parameter)))
    # A table of positions may start with entries of about 1, and would hardly change at the rate that suits a bias.
    size = parameter.norm() / parameter.numel() ** 0.5 if parameter.ndim > 1 else parameter.new_zeros(())
    reach = (_SHARE_OF_SIZE * size.abs().to(zeros.dtype)).clamp(_SHARE_OF_RADIUS, _SHARE_OF_SIZE)
    return {"mean": zeros, "root_mean_square": zeros.clone(), "reach": reach * min(1, pace), "weight": 0.0, "steps": 0}


class Diagonal(Rule):
    """Steps parameters of one shape and age together."""

    def __init__(self, weights: list[Tensor], states: list[State], group: Group, role: Role) -> None:
        super().__init__(weights, states, group)
        self.role, dtype = role, working_dtype(weights[0]).to_real()
        self._mean, self._root, self._reach = (
            self._stack(name, dtype).view(len(weights), -1) for name in ("mean", "root_mean_square", "reach")
        )

    def gather(self, gradient_of: Gradients) -> Tensor:
        stacked = as_real(torch.stack([*map(gradient_of, self.weights)]))
        self._gradient = stacked.to(self._mean.dtype).reshape(self._mean.shape)
        return self._gradient.abs().sum(1)

    def move(self, stride: Stride, share: float, head: AffineLayer | None) -> None:
        group, gradient, first = self.group, self._gradient, self.states[0]
        del self._gradient
        gradient = gradient if (weight := share * stride.clipping) == 1 else gradient.mul_(weight)
        coefficient = self.role is Role.COEFFICIENT
        momentum = group["momentum"] ** (share * stride.forgetting if coefficient else share)
        counts = {"steps": first["steps"] + 1, "weight": momentum * first["weight"] + 1 - momentum}
        for state in self.states:
            state.update(counts)
        self._mean.lerp_(gradient, 1 - momentum)
        decay = _COEFFICIENT_SQUARE_DECAY if coefficient else SQUARE_DECAY
        decay = _SQUARE_DECAY_BESIDE_SETS if self.role is Role.BESIDE_SETS else decay
        update_root_mean_square(self._root, gradient, counts["steps"], decay)
        if not (rate := float(group["lr"]) * share):
            return
        # A coefficient may have far to go after the network has settled, so it keeps its pace.
        radius = rate * (
            min(1, stride.control.trust / _ENOUGH_TRUST) * _COEFFICIENT_SHARE / _SHARE_OF_RADIUS
            if coefficient
            else stride.radius
        )
        radius *= _BOOST_BESIDE_SETS if self.role is Role.BESIDE_SETS else 1
        floor = self._root.mean(1, keepdim=True).mul_(_NOISE_FLOOR).add_(tiny(self._root))
        moves = (self._mean / (self._root + floor)).nan_to_num_(0, 0, 0)
        if self.role is Role.VECTOR:
            # A gain may have to grow severalfold, while a faster rate would let noise scatter it.
            most = self._reach * (_STEADY_BOOST / _SHARE_OF_RADIUS)  # Less for a trained one, whose reach is shorter
            moves.mul_(moves.square().mean(1, keepdim=True).div_(_BY_CHANCE).clamp_(max=most).clamp_min_(1))
        moves.mul_(self._reach)
        values = [as_real(weight) for weight in self.weights]
        if self.role is Role.WEIGHT and group["weight_decay"]:
            torch._foreach_mul_(values, 1 - _SHARE_OF_RADIUS * radius * stride.decaying * group["weight_decay"])
        torch._foreach_add_(values, moves.view(-1, *values[0].shape).unbind(), alpha=-radius / counts["weight"])
