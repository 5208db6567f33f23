"""FastEMSA's rule for free matrices. Several layers are stepped together."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.control.joining import padded_to, together
from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.factor import tiny
from pontryagin.curvature.layout import USUAL_ROWS, Layout, samplings_to_a_renewal
from pontryagin.curvature.moments import Moments, Sides, Wanted
from pontryagin.curvature.tokens import Tokens
from pontryagin.maximisers.closed_form import maximise
from pontryagin.optim.closed_form_state import factors_in
from pontryagin.optim.restraint import restraint
from pontryagin.optim.rule import Gradients, Group, Rule, State
from pontryagin.optim.shrinkage import is_due, shrinkage
from pontryagin.optim.step_control import Stride
from pontryagin.optim.workspace import Scratches, Workspace

_INPUT_SHARE_OF_DAMPING = 0.3
_MEMORISING_ON_INPUTS, _MEMORISING_ON_COSTATES = 8.0, 2.0
_SMALL = 400  # Inputs plus outputs up to which the spectral norm gains more than it costs
_NARROW = 8
_WELL_FED_ENTRIES, _MOST_ROUGHNESS = 100, 16.0  # Past the first, the damping grows with the root of the entries.
_FEEDING_RATE = 0.08
_MIX = 0.03  # The rate at which gradients feed moments that have rows
_INPUT_RANGE = 10.0  # How far from 1 the mean squared input may be put, where only gradients tell
_FACTORISATION_ATTEMPTS = 7
_USUAL_SWELLING = 1.3
_SLOT_FIGURES = ("output_size", "reach", "gain", "scale")


def _norm(slots: Tensor) -> Tensor:
    return torch.linalg.vector_norm(slots, dim=(1, 2), keepdim=True)


def _gains_by_spectral_norm(layer: AffineLayer, biased: bool) -> bool:
    widths = layer.inputs + biased, layer.outputs
    return sum(widths) <= _SMALL * (2 if layer.convolution else 1) and min(widths) > _NARROW


def _roughness(layer: AffineLayer, state: State) -> float:
    """What multiplies the damping. Gradients give rougher moments than rows do, the more so for a large weight."""
    entries = 0 if state["samplings"] else layer.inputs * layer.outputs
    return min(_MOST_ROUGHNESS, max(1.0, (entries / _WELL_FED_ENTRIES) ** 0.5))


class Head(NamedTuple):
    """Where a stack holds the layer that gives the prediction."""

    slots: slice
    damping: Tensor  # What that of its inputs is multiplied by


class ClosedForm(Rule):
    """Moments come from rows where the recorder has seen the layers run, and otherwise from their gradients.

    Each layer has a slot for each of its groups. `layout` is the frame that zeros pad them all to.
    """

    def __init__(
        self,
        layers: list[AffineLayer],
        layout: Layout,
        states: list[State],
        group: Group,
        bias_group: Group,
        scratches: Scratches,
        trained_share: float,
    ) -> None:
        super().__init__([layer.weight for layer in layers], states, group)
        self.layers, self.layout, self.bias_group, self._trained_share = layers, layout, bias_group, trained_share
        self.slots, dtype = len(layers) * layout.groups, working_dtype(layers[0].weight).to_real()
        names = [name for name, value in states[0].items() if torch.is_tensor(value)]
        # Laid out as the weights are, since a copy that transposes is ten times slower.
        by_columns = {"momentum": layers[0].transposed}
        stacked = {name: self._stack(name, dtype, by_columns.get(name, False)).flatten(0, 1) for name in names}
        self._momentum, self.pace = stacked["momentum"], states[0]["pace"]
        self.first_size, self.reach, self.gain, self.scale = (stacked[name] for name in _SLOT_FIGURES)
        self._sampled_size, self._first_norm = stacked["slope_size"], stacked["first_norm"]
        widths = [layer.inputs + layout.biased for layer in layers], [layer.outputs for layer in layers]
        self._input_widths, self.output_widths = (self._per_slot(own)[..., None] for own in widths)
        uneven = tuple(self._per_slot(own) if len(set(own)) > 1 else None for own in widths)
        self.inputs, self.costates = factors_in(states[0] | stacked, uneven)
        self._sides = {layer: Sides(*factors_in(own), layout.biased) for layer, own in zip(layers, states, strict=True)}
        gainful = [_gains_by_spectral_norm(layer, layout.biased) for layer in layers]
        self._gainful = self._per_slot(gainful)[..., None] if any(gainful) else None
        self.head: Head | None = None  # Set with the reaches, and read only on that step
        self.renewed, self.interval = False, 1  # At the latest sampling, and the samplings from one renewal to the next
        self._workspace = Workspace(layers, layout.biased, self._momentum, scratches)

    @property
    def _resting(self) -> bool:
        """Whether the factors sit out the next sampling."""
        return all(state["rest"] for state in self.states)

    def sides(self) -> Wanted:
        return dict.fromkeys(self._sides) if self._resting else {**self._sides}

    def gather(self, gradient_of: Gradients) -> Tensor:
        gradient = self._workspace.fresh_gradient(gradient_of)
        self._sizes = torch.abs(gradient, out=self._workspace.buffers[1]).sum((1, 2))
        return self._sizes

    def cosines(self, earlier: Gradients, latest: Gradients) -> Tensor:
        """Between two gradients once whitened, for each slot. NaN where either is zero."""
        _, spare, kept = self._workspace.buffers

        def whitened(gradient_of: Gradients) -> tuple[Tensor, Tensor, Tensor]:
            sizes = self.gather(gradient_of)
            gradient = self._workspace.gradient(keep=False).div_(sizes.view(-1, 1, 1))
            direction = self.inputs.right(self.costates.left(gradient, spare))
            return gradient, direction, torch.mul(direction, gradient, out=spare).sum((1, 2)).sqrt_()

        gradient, _, first_length = whitened(earlier)
        kept.copy_(gradient)
        _, direction, second_length = whitened(latest)
        return direction.mul_(kept).sum((1, 2)) / (first_length * second_length)

    def norms(self) -> Tensor:
        """Of each slot's momentum and gradient, as (2, slots), with no square that could leave float32's range."""
        unit, spare = self._sizes.view(-1, 1, 1).clamp_min(tiny(self._sizes)), self._workspace.buffers[1]
        parts = self._momentum, self._workspace.gradient(keep=True)
        return torch.stack([_norm(torch.div(part, unit, out=spare)) for part in parts]).mul_(unit).flatten(1)

    @property
    def unmeasured(self) -> bool:
        return not all(state["samplings"] or state["feedings"] for state in self.states)

    @property
    def _from_rows(self) -> bool:
        return all(state["samplings"] for state in self.states)

    def slots_of(self, layer: AffineLayer) -> slice:
        start = self.layers.index(layer) * self.layout.groups
        return slice(start, start + self.layout.groups)

    def input_sizes(self) -> Tensor:
        return self.inputs.diagonal(self.inputs.moment).sum(1, keepdim=True).sqrt_()[..., None]

    def output_sizes(self) -> Tensor:
        """In root mean square, as A gives them."""
        squares = self.inputs.squares(self._workspace.weights())
        return squares.div_(self.output_widths).sqrt_().nan_to_num_(0, 0, 0)

    def size_of_unit_move(self, stride: Stride) -> Tensor:
        """√tr(D (A + εS) Dᵀ) for a D that moves the output by 1."""
        return ((1 + _INPUT_SHARE_OF_DAMPING * stride.damping) * self.output_widths).sqrt_()

    def _rates(self, counter: str, rates: list[float]) -> Tensor | float:
        """Counts a sample for each layer with a rate, and gives each slot's. The first samples are averaged evenly."""
        for position, state in enumerate(self.states):
            if rates[position]:
                state[counter] += 1
                rates[position] = max(rates[position], 1 / state[counter])
        return self._for_slots(rates)

    def _for_slots(self, values: list[float]) -> Tensor | float:
        return values[0] if len(set(values)) == 1 else self._per_slot(values)

    def _per_slot(self, values: Sequence[float]) -> Tensor:
        """Each layer's value, as (slots, 1)."""
        rows = [[value] for value in values for _ in range(self.layout.groups)]
        return torch.tensor(rows, dtype=self._momentum.dtype, device="cpu").to(self._momentum.device, non_blocking=True)

    def _feed(self, stride: Stride, mix: float) -> None:
        """Each side's moment from the gradient, with the other side whitened (Lin and others 2025).

        It is all that a layer without rows has, and is mixed into the moments of the others at the rate `mix`. Less its
        running mean, the gradient also shows where the run oscillates, and those directions are damped.
        """
        unseen = [not state["samplings"] for state in self.states]
        alone = self._for_slots([float(alone) for alone in unseen])
        rates = self._rates("feedings", [_FEEDING_RATE * alone for alone in unseen]) + mix * (1 - alone)
        momentum = self.group["momentum"] ** stride.forgetting
        _, x, spare = self._workspace.buffers
        torch.add(self._workspace.gradient(keep=True), self._momentum, alpha=momentum - 1, out=x)
        # Over its largest entry, no product leaves float32's range.
        x.div_(torch.abs(x, out=spare).amax((1, 2), keepdim=True).clamp_min_(tiny(x)))
        inputs = self.inputs.unit(self.inputs.outer(x.mT, self.costates.left(x, spare).mT)).view(self.slots, -1)
        if not isinstance(self.costates, Tokens):
            self.costates.absorb(self.costates.unit(self.costates.outer(x, self.inputs.right(x, spare))), rates)
        size = self.inputs.mean_diagonal
        if any(unseen) and self.layout.biased:
            # A bias's input is 1, which gives the others a scale. Within limits, since a bias may have no effect.
            own = self.inputs.diagonal(self.inputs.moment).gather(1, self._input_widths[:, 0].long() - 1)
            change = ((size / own).clamp_(1 / _INPUT_RANGE, _INPUT_RANGE) / size).pow_(alone)
            self.inputs.moment.view(self.slots, -1).mul_(change)
            size = size * change
        self.inputs.absorb(inputs.mul_(size), rates)

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:
        rows = max(measured[layer].rows if layer in measured else USUAL_ROWS for layer in self.layers)
        ageing = min(1, self.pace) / stride.damping  # Heavy damping hides what a stale moment has missed.
        self.interval = samplings_to_a_renewal(self.layout, rows, ageing, self._trained_share)
        self.renewed = not self._resting
        # A low-rank factor takes a few renewals to find its directions.
        most = stride.control.steps if self.renewed else min(state["rest"] for state in self.states) - 1
        for state in self.states:
            state["rest"] = min(most, self.interval - 1)
        if self.renewed:
            self._renew(measured, stride)

    def hold_head(self, head: Head) -> None:
        """Its errors go straight into the prediction, so its factors never rest."""
        self.head, self.interval = head, 1
        for state in self.states:
            state["rest"] = 0

    def _renew(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:
        if any(fresh := [layer in measured for layer in self.layers]):
            rates = self._rates("samplings", [stride.averaging * seen for seen in fresh])
            kept = [(state["input_moment"], state["costate_moment"]) for state in self.states]
            samples = [measured.get(layer, own)[:2] for layer, own in zip(self.layers, kept, strict=True)]
            inputs, costates = (
                torch.cat([padded_to((len(sample), *factor.moment.shape[1:]), sample) for sample in own])
                for factor, own in zip((self.inputs, self.costates), zip(*samples, strict=True), strict=True)
            )
            self.inputs.absorb(inputs, rates)
            self.costates.absorb(self.costates.unit(costates), rates)
        # A wide layer is spared the mix, which costs more than a step.
        mix = _MIX if stride.control.steps and not self.layout.low_rank else 0.0
        if mix or not self._from_rows:
            self._feed(stride, mix)

    def dampings(self, stride: Stride) -> list[Tensor]:
        """For each block of A, and of G."""
        widths = (layer.inputs + self.layout.biased for layer in self.layers)
        memorising = self._for_slots([stride.control.memorising_by(width) for width in widths])
        damping = stride.damping * self._for_slots([*map(_roughness, self.layers, self.states)])
        on_inputs = _INPUT_SHARE_OF_DAMPING * damping + _MEMORISING_ON_INPUTS * memorising
        on_costates = damping + _MEMORISING_ON_COSTATES * memorising
        dampings = [
            factor.moment.new_ones(self.slots, len(factor.moment) // self.slots).mul_(amount)
            for factor, amount in ((self.inputs, on_inputs), (self.costates, on_costates))
        ]
        if self.head:
            dampings[0][self.head.slots] *= self.head.damping
        return [own.flatten() for own in dampings]

    def _caution(self, slope_size: Tensor, stride: Stride) -> Tensor:
        """Inputs that drift where A has not seen them swell the whitened slope, and the output's true move with it."""
        if stride.sampled and self.renewed:
            self._sampled_size.copy_(slope_size.nan_to_num(0, 0, 0))
        share = (_USUAL_SWELLING * self._sampled_size / slope_size).clamp_max_(1)
        return torch.where(share > 0, share, 1)

    def _spectral(self, stride: Stride) -> Tensor | None:
        if self.group["norm"] == "auto":
            # Early on, the spectral norm stirs directions that the data does not pin down.
            return self._gainful if stride.control.precise else None
        return torch.ones_like(self.reach) if self.group["norm"] == "spectral" else None

    def _restrained(self, direction: Tensor, progress: float) -> Tensor:
        """The direction, shortened where it is large beside the weights. The reach keeps that cut."""
        direction = self._workspace.buffers[1].copy_(direction)
        weights = self._workspace.weights()
        widths = self._input_widths, self.output_widths
        shares = restraint(_norm(direction), _norm(weights), self.reach, widths, progress)
        if self.head:
            shares[self.head.slots] = 1
        self.reach.mul_(shares)
        return torch.mul(direction, shares, out=weights)

    def _shrunk(self, direction: Tensor, head: AffineLayer, *settings: float) -> Tensor:
        """The direction, with a pull toward zero on the weights of all but the head."""
        direction = self._workspace.buffers[1].copy_(direction)
        weights = self._workspace.weights(biases=False)
        size, inputs = _norm(weights), self._input_widths - int(self.layout.biased)
        torch.where(self._first_norm == 0, size, self._first_norm, out=self._first_norm)
        shares = shrinkage(_norm(direction), size, self._first_norm, inputs, *settings)
        if head in self.layers:
            shares[self.slots_of(head)] = 0
        return weights.mul_(shares).add_(direction)

    def move(self, stride: Stride, share: float, head: AffineLayer | None) -> None:
        """Move each layer's output by up to the radius times its reach, in root mean square."""
        group, workspace = self.group, self._workspace
        if stride.feeding and not (self._from_rows or self.unmeasured):
            self._feed(stride, 0.0)
        momentum = group["momentum"] ** (stride.forgetting * share)
        gradient, (_, spare, moving) = workspace.gradient(keep=False), workspace.buffers
        if (weight := share * stride.clipping) != 1:
            gradient.mul_(weight)
            self._sizes = self._sizes * weight
        torch.ne(gradient, 0, out=moving)
        reach = self.reach
        if isinstance(self.costates, Tokens):
            for state in self.states:
                state["token_steps"] += 1
            self.costates.observe(torch.abs(gradient, out=spare).sum(2), self.states[0]["token_steps"])
            reach = reach * self.costates.share_seen.sqrt_()  # Or a few rows would make the whole table's move.
        torch.add(gradient, self._momentum, alpha=momentum, out=self._momentum)
        radius, bias_radius = (float(own["lr"]) * stride.radius * share for own in (group, self.bias_group))
        if not (radius or bias_radius or stride.sampled):  # What a sampled step finds limits later ones.
            return
        # Near a size of 1, no product leaves float32's range.
        slope = gradient.add_(self._momentum, alpha=momentum).div_(self._sizes.view(-1, 1, 1))
        direction, square = maximise(slope, self.costates, self.inputs, self._spectral(stride), spare)
        lengths = square.rsqrt_()
        if self.layout.wide:
            reach = reach * self._caution(self._sizes.view(-1, 1, 1) / lengths, stride)
        direction.mul_(lengths.mul_(reach))
        from_scratch = self.pace == 1 and not self.layout.tokens
        if from_scratch and stride.sampled:
            direction = self._restrained(direction, stride.control.progress)
        if from_scratch and head and is_due(stride) and self._from_rows:
            direction = self._shrunk(direction, head, radius, momentum, stride.control.progress)
        # An entry with no gradient rests, as a pruned one must. So does a layer that rounding has left no size.
        direction.mul_(moving).nan_to_num_(0, 0, 0)
        if group["weight_decay"]:
            torch._foreach_mul_(self.weights, 1 - radius * stride.decaying * group["weight_decay"])
        workspace.add_to_weights(-radius, -bias_radius)


def factorise_all(stacks: list[ClosedForm], stride: Stride) -> int:
    """Invert the renewed moments, with ten times the damping after each failure. Gives how many stacks still fail."""
    waiting = {stack: stack.dampings(stride) for stack in stacks if stack.renewed}
    for _ in range(_FACTORISATION_ATTEMPTS):
        if not waiting:
            break
        flags = []
        for stack, dampings in waiting.items():
            failures = [
                factor.invert(own) for factor, own in zip((stack.inputs, stack.costates), dampings, strict=True)
            ]
            for damping, failed in zip(dampings, failures, strict=True):
                damping.mul_(1 + 9 * failed)
            flags.append(torch.cat(failures).any())
        waiting = dict(compress(waiting.items(), together(flags).tolist()))
    return len(waiting)
