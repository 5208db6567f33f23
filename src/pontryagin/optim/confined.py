"""FastEMSA's rule for a layer whose weight is confined to a set."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.blocks import Blocks, input_scales
from pontryagin.curvature.factor import update_root_mean_square
from pontryagin.curvature.layout import Layout, Side, blocked_inputs
from pontryagin.curvature.moments import Moments, Sides
from pontryagin.maximisers.sets import WeightSet
from pontryagin.maximisers.within_set import TURNS, Quota, Turn, spend, take_turn, turn_of
from pontryagin.models.constraints import codes_of, scale_of, write_codes
from pontryagin.optim.rule import Gradients, Group, Rule, State
from pontryagin.optim.step_control import Stride

_INTERVAL = 2  # Steps between turns
_ROUND = _INTERVAL * TURNS
_ALIGNMENT = 8  # A multiple of `TURNS`
_DAMPING = 0.5
_ROW_DECAY = 0.98  # In one turn
_QUIET_ROW = 0.3  # Of the mean size: quieter rows are not scaled up further
_LOUDEST = 3.0  # Times a row's usual size: louder gradients are scaled down
_SCALE_RATE = 0.3
_WITNESSED = 1024
_STEADY_FORGETTING, _STEADY_PUSH, _CHANCE_STEADINESS = 8.0, 10.0, 0.1
_USUAL_INPUTS, _MOST_INPUTS, _WIDTH_POWER = 400, 1600, 0.8
_KEPT = 0.9  # The least share of its entries that a turn keeps, whatever the price
_LEAST_SCALE = 1e-12


class _Rates(NamedTuple):
    push: float  # How far the slope asks to move, for each unit of radius
    forgetting: float  # How fast it is forgotten, likewise
    caution: float  # How many times its cost a move must gain, or noise flips weights back and forth
    fine_tuning: float  # The share of a free weight's pace, in a trained model


_CODE_RATES, _VALUE_RATES = _Rates(50.0, 0.1, 2.3, 0.12), _Rates(1.6, 0.7, 1.3, 0.3)


def confined_layout(layer: AffineLayer) -> Layout:
    """The solve has no use for G, and needs blocks of A that divide into turns."""
    width, blocks, size, _ = blocked_inputs(layer)
    inputs = Side(width, blocks, size if size <= _ALIGNMENT else size + -size % _ALIGNMENT)
    return Layout(layer.groups, Side(layer.outputs, layer.outputs, 1), inputs, biased=False)


def new_confined_state(layer: AffineLayer, device: torch.device, pace: float = 1.0) -> State:
    inputs, zeros = confined_layout(layer).inputs, partial(torch.zeros, device=device)
    return {
        "steps": 0,
        "samplings": 0,
        "travelled": 0.0,  # The sum of the radii in this round of turns
        "pace": pace,
        "prices": zeros(TURNS),
        "push": zeros(()),
        "slope": zeros(layer.groups, layer.outputs, layer.inputs),
        "slope_along_codes": zeros(layer.groups, layer.outputs, 1),
        "row_sizes": zeros(layer.groups, layer.outputs, 1),
        "inputs": torch.eye(inputs.size, device=device).repeat(layer.groups * inputs.blocks, 1, 1),
        "unit": zeros(()),
        "steadiness": zeros(()),
        "witness": zeros(min(_WITNESSED, layer.weight.numel())),
        "flips_and_zeros": zeros(2),
    }


class Confined(Rule):
    """Gathers the slope M̄ on every step, and spends that of a few columns on their move within the set."""

    def __init__(self, layer: AffineLayer, weight_set: WeightSet, state: State, group: Group) -> None:
        super().__init__([layer.weight], [state], group)
        self.layer, self.weight_set, self.state = layer, weight_set, state
        self._rates, self._side = _CODE_RATES if weight_set.scaled else _VALUE_RATES, confined_layout(layer).inputs
        device, dtype = layer.weight.device, working_dtype(layer.weight)
        if "prices" not in state:  # It was saved when all the columns moved at once. A new round starts.
            kept = {name: state[name] for name in ("samplings", "slope", "row_sizes", "inputs", "unit")}
            state.update(new_confined_state(layer, device), **kept, steps=state["steps"] + -state["steps"] % _ROUND)
        for name in [name for name, value in state.items() if torch.is_tensor(value)]:
            state[name] = state[name].to(device, dtype)
        self._pace = 1 if state["pace"] == 1 else self._rates.fine_tuning * min(1, state["pace"])
        self._lay_out_slope()
        self._shared += [(name, state[name]) for name in ("inputs", "slope")]
        # Only for sampling: neither is inverted, and the second gives no more than the shape of a sample.
        moments = state["inputs"], state["row_sizes"].view(-1, 1, 1)
        inputs, costates = (Blocks(moment, moment, layer.groups, scaled=True) for moment in moments)
        self._sides = Sides(inputs, costates, biased=False)
        self._set_metric()
        self._set_usual_sizes()

    def _lay_out_slope(self) -> None:
        """In the weight's order, with padding, so that it can be seen both by rows and in A's blocks."""
        layer, side, slope = self.layer, self._side, self.state["slope"]
        whole = slope.new_zeros(layer.outputs, layer.groups * side.padded)
        whole = whole.T.contiguous().T if layer.transposed else whole
        self._by_block = whole.unflatten(1, (-1, side.size)).transpose(0, 1)
        self.state["slope"] = whole.unflatten(1, (layer.groups, -1)).transpose(0, 1)[..., : side.width].copy_(slope)

    def sides(self) -> dict[AffineLayer, Sides]:
        return {self.layer: self._sides}

    def gather(self, gradient_of: Gradients) -> Tensor:
        self._gradient = self.layer.as_matrices(gradient_of(self.layer.weight).to(self._metric.dtype))
        self._row_sizes = self._gradient.abs().sum(2, keepdim=True)
        return self._row_sizes.flatten()

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:
        if moments := measured.get(self.layer):
            self.state["samplings"] += 1
            self._sides.inputs.absorb(moments.inputs, max(stride.averaging, 1 / self.state["samplings"]))
            self._set_metric()

    def _set_metric(self) -> None:
        """A + εS and its diagonal, both divided by the diagonal's mean."""
        layer, metric = self.layer, self.state["inputs"].clone()
        diagonal = metric.diagonal(dim1=1, dim2=2).add_(input_scales(metric, layer.groups), alpha=_DAMPING)
        diagonal = diagonal.reshape(layer.groups, 1, -1)[..., : layer.inputs]
        self._mean_square_input = diagonal.mean()
        self._diagonal = diagonal / self._mean_square_input
        self._metric = metric.div_(self._mean_square_input)
        self._turns: dict[int, Turn] = {}

    def _set_usual_sizes(self) -> None:
        self._usual = self.state["row_sizes"].maximum(_QUIET_ROW * self.state["row_sizes"].mean())

    def move(self, stride: Stride, share: float) -> None:
        gradient, row_sizes, layer, state = self._gradient, self._row_sizes, self.layer, self.state
        del self._gradient
        if not (radius := float(self.group["lr"]) * stride.radius * share * self._pace):
            return
        if share != 1:
            gradient, row_sizes = gradient * share, row_sizes * share
        number, wait = divmod(state["steps"] % _ROUND, _INTERVAL)
        state["steps"] += 1
        state["travelled"] += radius
        if not wait:
            update_root_mean_square(state["row_sizes"], row_sizes, 1 + state["steps"] // _INTERVAL, _ROW_DECAY)
            self._set_usual_sizes()
        # Behind a BatchNorm, a row that has just emptied has a gradient hundreds of times its usual one.
        divisors = self._usual.maximum(row_sizes / _LOUDEST)
        if not (number or wait):
            self._measure(gradient / divisors, row_sizes / divisors)
            self._begin_round()
        factors = torch.div(state["unit"], divisors, out=divisors).nan_to_num_(0, 0, 0)
        state["slope"].addcmul_(gradient, factors, value=-radius)
        if wait:
            return
        weights = layer.as_matrices(layer.weight.detach())
        if self.weight_set.scaled:
            along = (gradient * weights).sum(2, keepdim=True)
            state["slope_along_codes"].addcmul_(along, factors, value=-radius * _INTERVAL)
        if number < self._side.size:
            self._take_turn(weights, number, radius)
            if weights.data_ptr() != layer.weight.data_ptr():  # Filters with their channels last were copied.
                layer.weight.copy_(layer.as_weight(weights))

    def _measure(self, gradient: Tensor, row_sizes: Tensor) -> None:
        """Of a gradient whose rows are scaled: what brings it to unit size, and its cosine with the last round's."""
        state, flat = self.state, gradient.flatten()
        places = torch.arange(len(state["witness"]), device=flat.device) * 2654435761 % len(flat)
        witness = F.normalize(flat[places].nan_to_num_(0, 0, 0), dim=0)
        state["steadiness"], state["witness"] = state["steadiness"].lerp(witness @ state["witness"], 0.3), witness
        # The sums are at hand on every step; their ratio to the norm in A's diagonal changes slowly.
        square = gradient.square_().mean(1, keepdim=True).div_(self._diagonal).mean()
        unit = (row_sizes.square_().mean() / square).sqrt_()
        state["unit"] = torch.where(unit.isfinite(), unit, state["unit"])

    def _begin_round(self) -> None:
        """Move the scales, apply the weight decay, and find the change in each entry that a unit of slope asks for."""
        layer, state, travelled = self.layer, self.state, self.state["travelled"]
        codes, decay = codes_of(layer, self.weight_set), self.group["weight_decay"] * travelled
        if self.weight_set.scaled:
            lengths, scale = torch.linalg.vector_norm(codes, dim=2, keepdim=True), scale_of(layer)
            growth = (state["slope_along_codes"] / (lengths * scale)).nan_to_num_(0, 0, 0)
            growth.clamp_(-2 * travelled, 2 * travelled).mul_(_SCALE_RATE).sub_(decay)
            scale.mul_(growth.exp_()).clamp_min_(max(_LEAST_SCALE, torch.finfo(scale.dtype).tiny))
            state["slope_along_codes"].zero_()
            write_codes(layer, self.weight_set, codes)
            size = (lengths.square().mean() / layer.inputs).sqrt_().clamp_min_(0.3)
            # One flip changes a narrow layer's output by much, and a code with many levels need not saturate.
            least = self._rates.push * (min(layer.inputs, _MOST_INPUTS) / _USUAL_INPUTS) ** _WIDTH_POWER
            # A steady slope is soon forgotten, and must reach a flip before then.
            push = (_STEADY_PUSH * state["steadiness"]).clamp_min_(least)
            state["push"] = (push * size.minimum(1 / size)).maximum(_VALUE_RATES.push * size)
        else:
            if decay:
                write_codes(layer, self.weight_set, self.weight_set.nearest(codes * math.exp(-decay)))
            kept = layer.inputs * (1 - self.weight_set.sparsity)
            state["push"] = self._rates.push * (kept * self._mean_square_input).rsqrt()
        state["travelled"], state["flips_and_zeros"][1] = 0.0, codes.numel() - codes.bool().sum()

    def _quota(self, weights: Tensor, own: Tensor) -> Quota:
        """A turn has the room that the others leave. If weights were set by hand and leave none, it has its share."""
        every, held = torch.stack([weights.bool().sum(), own.bool().sum()]).tolist()
        most, turns = self.weight_set.most_nonzero(weights.numel()), min(TURNS, self._side.size)
        room = max(most - every + held, min(held, most // turns))
        return Quota(int(_KEPT * min(held, room)), room, self.state["prices"][:turns].mean())

    def _take_turn(self, weights: Tensor, number: int, radius: float) -> None:
        layer, state, weight_set = self.layer, self.state, self.weight_set
        if number not in self._turns:
            self._turns[number] = turn_of(self._metric, number, layer.groups, layer.inputs)
        turn = self._turns[number]
        own, slope = weights[..., turn.columns], state["slope"][..., turn.columns]
        scale, old = scale_of(layer) if weight_set.scaled else None, own.to(slope.dtype, copy=True)
        old = old if scale is None else weight_set.nearest(old.div_(scale))
        quota = self._quota(weights, old) if weight_set.sparsity else None
        new, margin = take_turn(weight_set, old, slope * state["push"], turn, self._rates.caution, quota)
        own.copy_(new if scale is None else new.to(own.dtype) * scale)
        if margin is not None:
            state["prices"][number] = margin
        move = new - old
        if not number:
            flips = new.sign_().sub_(old.sign_()) if scale is None else move
            state["flips_and_zeros"][0] = flips.bool().sum() * (weights.numel() / (_ROUND * own.numel()))
        spend(self._by_block, move.div_(state["push"]), turn)
        # A long memory averages noise away. With no noise it only winds up, and keeps codes dithering.
        forgetting = (state["steadiness"] - _CHANCE_STEADINESS).clamp_min_(0).mul_(_STEADY_FORGETTING)
        slope.mul_(forgetting.add_(self._rates.forgetting).mul_(-_ROUND * radius).exp_())
