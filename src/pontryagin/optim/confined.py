"""FastEMSA's rule for a layer whose weight is confined to a set. docs/methods.md explains it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.factor import tiny
from pontryagin.curvature.layout import Layout, Side
from pontryagin.curvature.moments import Moments, Sides
from pontryagin.maximisers.sets import WeightSet
from pontryagin.maximisers.within_set import choose, contest
from pontryagin.models.constraints import codes_of, scale_of, set_of
from pontryagin.optim.closed_form_state import factor_in, identity_factor
from pontryagin.optim.rule import Group, Rule, State, dense_gradient
from pontryagin.optim.step_control import Stride

_RANK, _NARROW = 8, 32
# Heavy, since it is the gradient in the leading directions that corrects the rounding errors which matter.
_INPUT_DAMPING, _COSTATE_DAMPING = 5.0, 1.5
_FORGETTING = 2.0  # The power to which the group's `momentum` is raised
_SMALL = 2**14  # Entries up to which a layer moves on every second step, and not every third
_ROUND = 4  # Moves between contests for a quota's room, and between counts of flips
_PROGRESS_POWER, _LEAST_SLOWING = 0.25, 0.25
_CODE_RATE, _VALUE_RATE, _SCALE_RATE = 0.3, 3.5, 0.6
_LARGE_CODES = 2.0  # The size past which codes move in proportion to it
_FINE_TUNING = 0.25  # The share of a free weight's pace, in a trained model
_PULL = 0.08
_WITNESSED_ROWS = 4
_LEAST_SCALE = 1e-12


def confined_layout(shape: Sequence[int]) -> Layout:
    """For a weight of (groups, outputs, inputs)."""
    groups, *widths = shape
    outputs, inputs = (Side(width, 1, width, _RANK if width > _NARROW else 0) for width in widths)
    return Layout(groups, outputs, inputs, biased=False)


def _witnessed(weights: Tensor) -> Tensor:
    return weights[0, :: -(-weights.shape[1] // _WITNESSED_ROWS)]


def new_confined_state(shape: Sequence[int], device: torch.device, pace: float = 1.0) -> State:
    layout, zeros = confined_layout(shape), torch.zeros(shape, device=device)
    return {
        "steps": 0,
        "samplings": 0,
        "travelled": 0.0,  # The sum of the radii since the last move
        "pace": pace,
        "slope": zeros,  # The running mean of the gradient
        "remainder": zeros.clone(),  # What the codes were asked to move, and have not
        "witness": _witnessed(zeros).clone(),  # Some of the weights, as the last move left them
        "price": zeros.new_zeros(()),
        "flips_and_zeros": zeros.new_zeros(2),
        **identity_factor("input", layout.inputs, layout.groups, zeros),
        **identity_factor("costate", layout.outputs, layout.groups, zeros),
    }


class Confined(Rule):
    """Takes the nearest allowed point to the closed form's move, and carries the remainder on to the next.

    `turn` numbers the constrained layers, so that neighbours move on different steps.
    """

    def __init__(self, layer: AffineLayer, weight_set: WeightSet, state: State, group: Group, turn: int) -> None:
        super().__init__([layer.weight], [state], group)
        self.layer, self.weight_set, self.state = layer, weight_set, state
        for name in [name for name, value in state.items() if torch.is_tensor(value)]:
            self._stack(name, working_dtype(layer.weight), layer.transposed and name in ("slope", "remainder"))
        self._sides = Sides(factor_in(state, "input", layer.groups), factor_in(state, "costate", layer.groups), False)
        self._pace = 1 if state["pace"] == 1 else _FINE_TUNING * min(1, state["pace"])
        self._interval, self._turn = 2 if layer.weight.numel() <= _SMALL else 3, turn
        if not state["steps"]:
            state["flips_and_zeros"][1] = (layer.weight == 0).sum()

    def release(self) -> None:
        if set_of(self.layer) != self.weight_set:
            for name in ("remainder", "price"):
                self.state[name].zero_()
        super().release()

    def sides(self) -> dict[AffineLayer, Sides]:
        return {self.layer: self._sides}

    def gather(self) -> Tensor:
        self._gradient = self.layer.as_matrices(dense_gradient(self.layer.weight).to(self.state["slope"].dtype))
        self._row_sizes = self._gradient.abs().sum(2, keepdim=True)
        return self._row_sizes.flatten()

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:
        if moments := measured.get(self.layer):
            self.state["samplings"] += 1
            rate, (inputs, costates, _) = max(stride.averaging, 1 / self.state["samplings"]), self._sides
            inputs.absorb(moments.inputs, rate)
            costates.absorb(costates.unit(moments.costates), rate)
            if self.state["samplings"] % 2:  # So damped, an inverse ages slowly.
                for factor, damping in ((inputs, _INPUT_DAMPING), (costates, _COSTATE_DAMPING)):
                    factor.invert(factor.moment.new_full((factor.slots,), damping))

    def move(self, stride: Stride, share: float) -> None:
        state = self.state
        state["slope"].lerp_(self._gradient, 1 - self.group["momentum"] ** (_FORGETTING * share))
        del self._gradient
        if not (radius := float(self.group["lr"]) * stride.radius * share * self._pace):
            return
        # Codes do not settle as free weights do, so their steps shrink faster with the error.
        state["travelled"] += radius * max(_LEAST_SLOWING, stride.control.progress**_PROGRESS_POWER)
        moves, wait = divmod(state["steps"] + self._turn, self._interval)
        state["steps"] += 1
        if not wait:
            self._move_by(state["travelled"], new_round=moves % _ROUND == 0)
            state["travelled"] = 0.0

    def _move_by(self, radius: float, new_round: bool) -> None:
        layer, state, weight_set = self.layer, self.state, self.weight_set
        weights, decay = layer.as_matrices(layer.weight.detach()), radius * self.group["weight_decay"]
        # If the weights have been loaded or set by hand, what was carried would undo that.
        carried = (_witnessed(weights) == state["witness"]).all().to(state["slope"].dtype)
        input_size = self._sides.inputs.mean_diagonal[..., None]
        # Near a size of 1, no product leaves float32's range.
        spare = state["slope"].abs()
        slope = state["slope"] / spare.sum().clamp_min_(tiny(spare))
        sizes = vector_norm(slope, dim=2, keepdim=True).div_(layer.inputs**0.5)
        # In full precision the quotient is as good as the codes, except for counting flips.
        quick = weight_set.scaled and weights.dtype == slope.dtype and not new_round
        codes = weights / scale_of(layer) if quick else codes_of(layer, weight_set)
        if weight_set.scaled:
            lengths = vector_norm(codes, dim=2, keepdim=True)
            along = torch.mul(slope, codes, out=spare).sum(2, keepdim=True)
            self._move_scales(along.div_(sizes * lengths), radius, decay)
            unit = vector_norm(lengths).div_(_LARGE_CODES * codes.numel() ** 0.5).clamp_min_(1)
            # One flip changes a narrow layer's output by much.
            step = radius * _CODE_RATE * layer.inputs**0.5
        else:
            unit = (input_size * (layer.inputs * (1 - weight_set.sparsity) ** 0.5)).rsqrt_()
            step = radius * _VALUE_RATE
        # Added before the inverses, the pull balances the slope only where no allowed move gains.
        slope.addcmul_(state["remainder"], sizes.mul_(carried / unit), value=_PULL)
        direction = self._sides.inputs.right(self._sides.costates.left(slope, spare), slope)
        # A row with no gradient rests.
        factors = (self._row_sizes.sign_() * unit).div_(vector_norm(direction, dim=2, keepdim=True))
        start = codes * math.exp(-decay) if decay and not weight_set.scaled else codes
        wanted = torch.addcmul(start, state["remainder"], carried, out=state["remainder"])
        wanted.addcmul_(direction, factors.nan_to_num_(0, 0, 0), value=-step * layer.inputs**0.5)
        state["price"].mul_(carried)
        new = self._allowed(wanted, codes, new_round).to(weights.dtype)
        wanted.sub_(new)
        if new_round:
            pair = (new, codes) if weight_set.scaled else (new.sign(), codes.sign())
            flips = torch.ne(*pair, out=spare).sum() / self._interval
            state["flips_and_zeros"].copy_(torch.stack([flips, torch.eq(new, 0, out=spare).sum()]))
        torch.mul(new, scale_of(layer) if weight_set.scaled else 1, out=weights)
        state["witness"].copy_(_witnessed(weights))
        if weights.data_ptr() != layer.weight.data_ptr():  # Filters with their channels last were copied.
            layer.weight.copy_(layer.as_weight(weights))

    def _move_scales(self, along: Tensor, radius: float, decay: float) -> None:
        """`along` is the slope along each row's codes, over what chance would give it."""
        growth = along.nan_to_num_(0, 0, 0).clamp_(-2, 2).mul_(-_SCALE_RATE * radius).sub_(decay)
        scale = scale_of(self.layer)
        scale.mul_(growth.exp_()).clamp_min_(max(_LEAST_SCALE, tiny(scale)))

    def _allowed(self, wanted: Tensor, codes: Tensor, new_round: bool) -> Tensor:
        """Under a quota, a zero can return only once a round, since ranking the entries costs more than a move."""
        weight_set, room = self.weight_set, self.weight_set.most_nonzero(wanted.numel())
        if room == wanted.numel():
            return weight_set.nearest(wanted)
        kept = torch.ne(codes, 0, out=torch.empty_like(codes))
        if new_round and weight_set.scaled:
            return choose(weight_set, wanted, wanted.new_ones(()), room)
        if new_round:
            shift, kept, price = contest(weight_set.nearest(wanted), kept, self.state["price"], room)
            wanted.add_(shift)
            self.state["price"].copy_(price)
        return weight_set.nearest(wanted).mul_(kept)
