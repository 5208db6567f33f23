"""FastEMSA's rule for a layer whose weight is confined to a set. docs/methods.md explains it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.factor import tiny
from pontryagin.curvature.layout import Layout, Side
from pontryagin.curvature.moments import Moments, Sides, Wanted
from pontryagin.maximisers.sets import WeightSet
from pontryagin.maximisers.within_set import choose, contest
from pontryagin.models.constraints import codes_of, scale_of, set_of
from pontryagin.optim.closed_form_state import factor_in, identity_factor
from pontryagin.optim.pretrained import is_trained
from pontryagin.optim.rule import Gradients, Group, Rule, State
from pontryagin.optim.step_control import Stride

_RANK, _NARROW = 8, 32
# Heavy, since it is the gradient in the leading directions that corrects the rounding errors which matter.
_INPUT_DAMPING, _COSTATE_DAMPING = 5.0, 2.5
_FORGETTING = 2.0  # The power to which the group's `momentum` is raised
_SMALL = 2**14  # Entries up to which a layer moves on every second step, and not every third
_CONTESTS, _COUNTS = 2, 4  # Moves between contests for room among values, and between counts of flips
_PROGRESS_POWER, _LEAST_SLOWING = 0.25, 0.25
_CODE_RATE, _VALUE_RATE, _SCALE_RATE = 0.3, 3.5, 0.6
_CODE_PULL, _VALUE_PULL = 0.03, 0.08  # Of the slope's size, for each unit of remainder
_KEPT_POWER = 0.25  # Of the share that is kept: fewer values must each move further.
_LARGE_CODES = 2.0  # The size past which codes move in proportion to it
_HOLD, _HELD_INPUTS = 0.3, 32  # Of a flip, added to the remainder lest the code flip back. Less with more inputs.
_QUIET = 0.1  # Of its peak: a row whose gradient is smaller slows in proportion
_PEAK_DECAY, _NEARLY_DONE = 0.99, 0.05
_WHEN_TRAINED, _BESIDE_TRAINED = 0.02, 0.08  # Shares of the radius, for a trained weight and for a new one among them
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
        "met": False,  # Whether it has met a sampled step
        "samplings": 0,
        "travelled": 0.0,  # The sum of the radii since the last move
        "pace": pace,
        "slope": zeros,  # The running mean of the gradient
        "remainder": zeros.clone(),  # What the codes were asked to move, and have not
        "witness": _witnessed(zeros).clone(),  # Some of the weights, as the last move left them
        "row_sizes": zeros[..., :1].clone(),  # The largest of each row's gradient since the last move
        "peaks": zeros[..., :1].clone(),  # Of those, once the fit is nearly done
        "price": zeros.new_zeros(()),  # Of a place within the quota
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
        pace = state["pace"]
        self._pace = _WHEN_TRAINED if is_trained(pace) else _BESIDE_TRAINED if pace > 1 else pace
        self._interval, self._turn = 2 if layer.weight.numel() <= _SMALL else 3, turn
        if not state["steps"]:
            state["flips_and_zeros"][1] = (layer.weight == 0).sum()

    def release(self) -> None:
        """A remainder means nothing in another set."""
        if set_of(self.layer) != self.weight_set:
            for name in ("remainder", "price"):
                self.state[name].zero_()
        super().release()

    @property
    def unmeasured(self) -> bool:
        return not self.state["met"]

    def sides(self) -> Wanted:
        return {self.layer: self._sides}

    def gather(self, gradient_of: Gradients) -> Tensor:
        self._gradient = self.layer.as_matrices(gradient_of(self.layer.weight).to(self.state["slope"].dtype))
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

    def move(self, stride: Stride, share: float, head: AffineLayer | None) -> None:
        state, gradient = self.state, self._gradient
        del self._gradient
        if self.unmeasured and not stride.sampled:
            return
        if stride.clipping < 1:
            gradient, self._row_sizes = gradient * stride.clipping, self._row_sizes * stride.clipping
        state["slope"].lerp_(gradient, 1 - self.group["momentum"] ** (_FORGETTING * share))
        state["row_sizes"].clamp_(min=self._row_sizes)
        state["met"] = True
        if not (radius := float(self.group["lr"]) * stride.radius * share * self._pace):
            return
        # Weights in a set do not settle as free ones do, so their steps shrink faster with the error.
        state["travelled"] += radius * max(_LEAST_SLOWING, stride.control.progress**_PROGRESS_POWER)
        moves, wait = divmod(state["steps"] + self._turn, self._interval)
        state["steps"] += 1
        if not wait:
            if stride.control.left_to_do < _NEARLY_DONE:  # Until then every gradient falls fast, and no row is done.
                state["peaks"].mul_(_PEAK_DECAY).clamp_(min=state["row_sizes"])
            self._move_by(state["travelled"], self.group["weight_decay"] * stride.decaying, moves)
            state["row_sizes"].zero_()
            state["travelled"] = 0.0

    def _move_by(self, radius: float, decay: float, moves: int) -> None:
        layer, state = self.layer, self.state
        weights = layer.as_matrices(layer.weight.detach())
        # If the weights have been loaded or set by hand, what was carried would undo that.
        carried = (_witnessed(weights) == state["witness"]).all().to(state["slope"].dtype)
        for name in ("remainder", "price"):
            state[name].mul_(carried)
        # So scaled, no square leaves float32's range.
        spare = state["slope"].abs()
        size = spare.sum() * self._sides.inputs.mean_diagonal[..., None].rsqrt_()
        slope = state["slope"] / size.clamp_min_(tiny(size))
        move = self._move_codes if self.weight_set.scaled else self._move_values
        move(weights, slope, spare, radius, decay, moves)
        state["witness"].copy_(_witnessed(weights))
        if weights.data_ptr() != layer.weight.data_ptr():  # Filters with their channels last were copied.
            layer.weight.copy_(layer.as_weight(weights))

    def _move_codes(
        self, weights: Tensor, slope: Tensor, spare: Tensor, radius: float, decay: float, moves: int
    ) -> None:
        weight_set, inputs, scale = self.weight_set, self.layer.inputs, scale_of(self.layer)
        # In full precision the quotient is as good as the codes, except for counting flips.
        quick = weights.dtype == slope.dtype and moves % _COUNTS
        codes = weights / scale if quick else codes_of(self.layer, weight_set)
        sizes, lengths = (vector_norm(part, dim=2, keepdim=True) for part in (slope, codes))
        cosines = torch.mul(slope, codes, out=spare).sum(2, keepdim=True).div_(sizes * lengths).nan_to_num_(0, 0, 0)
        shrinkage = cosines.mul_(inputs**0.5).clamp_(-2, 2).mul_(_SCALE_RATE).add_(decay)
        scale.mul_(shrinkage.mul_(-radius).exp_()).clamp_min_(max(_LEAST_SCALE, tiny(scale)))
        unit = vector_norm(lengths).div_(_LARGE_CODES * codes.numel() ** 0.5).clamp_min_(1)
        # One flip changes a narrow layer's output by much.
        self._ask(slope, sizes, spare, unit, _CODE_PULL, radius * _CODE_RATE * inputs**0.5)
        wanted = self.state["remainder"].add_(codes)
        new = choose(weight_set, wanted, wanted.new_ones(()), weight_set.most_nonzero(wanted.numel()))
        hold = _HOLD * min(1, _HELD_INPUTS / inputs)
        wanted.sub_(torch.lerp(new, codes, hold, out=spare))
        if moves % _COUNTS == 0:
            self._count(new, codes, spare)
        torch.mul(new.to(weights.dtype), scale, out=weights)

    def _move_values(
        self, weights: Tensor, slope: Tensor, spare: Tensor, radius: float, decay: float, moves: int
    ) -> None:
        weight_set, state, values = self.weight_set, self.state, weights.to(slope.dtype)
        terms = self.layer.inputs * (1 - weight_set.sparsity) ** _KEPT_POWER
        unit = (terms * self._sides.inputs.mean_diagonal[..., None]).rsqrt_()
        sizes = vector_norm(slope, dim=2, keepdim=True)
        self._ask(slope, sizes, spare, unit, _VALUE_PULL, radius * _VALUE_RATE)
        wanted = state["remainder"].add_(values, alpha=math.exp(-radius * decay))
        new = weight_set.nearest(wanted)
        if (room := weight_set.most_nonzero(new.numel())) < new.numel():
            kept = torch.ne(values, 0, out=spare)
            if moves % _CONTESTS == 0:  # Only then can a zero return, since ranking the entries costs more than a move.
                shift, kept, price = contest(new, kept, state["price"], room)
                new = weight_set.nearest(wanted.add_(shift))
                state["price"].copy_(price)
            new.mul_(kept)
        if moves % _COUNTS == 0:
            self._count(new.sign(), values.sign(), spare)
        wanted.sub_(weights.copy_(new))

    def _ask(self, slope: Tensor, sizes: Tensor, spare: Tensor, unit: Tensor, pull: float, step: float) -> None:
        """Add the closed form's move to the remainder: `step` units in root mean square, in each row.

        `sizes` are the lengths of the slope's rows. Both are overwritten.
        """
        remainder, root = self.state["remainder"], self.layer.inputs**0.5
        # Added before the inverses, the pull can balance the slope only where no allowed move gains.
        slope.addcmul_(remainder, sizes.div_(unit), value=pull / root)
        direction = self._sides.inputs.right(self._sides.costates.left(slope, spare), slope)
        # A row rests if it has no gradient, or has found its codes while others have not.
        awake = (self.state["row_sizes"] / self.state["peaks"]).div_(_QUIET).clamp_max_(1)
        factors = awake.mul_(unit).div_(vector_norm(direction, dim=2, keepdim=True))
        remainder.addcmul_(direction, factors.nan_to_num_(0, 0, 0), value=-step * root)

    def _count(self, new: Tensor, old: Tensor, spare: Tensor) -> None:
        flips = torch.ne(new, old, out=spare).sum() / self._interval
        self.state["flips_and_zeros"].copy_(torch.stack([flips, torch.eq(new, 0, out=spare).sum()]))
