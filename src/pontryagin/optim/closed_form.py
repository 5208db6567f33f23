"""FastEMSA's rule for free matrices. Several layers are stepped together."""

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.factor import tiny
from pontryagin.curvature.layout import Layout
from pontryagin.curvature.moments import Moments, Wanted
from pontryagin.curvature.tokens import Tokens
from pontryagin.maximisers.closed_form import maximise
from pontryagin.optim.restraint import restraint
from pontryagin.optim.rule import Gradients, Group, Rule, State
from pontryagin.optim.shrinkage import is_due, shrinkage
from pontryagin.optim.stack_factors import StackFactors
from pontryagin.optim.step_control import Stride
from pontryagin.optim.workspace import Scratches, Workspace

_SMALL = 400  # Inputs plus outputs up to which the spectral norm gains more than it costs
_NARROW = 8
_USUAL_SWELLING = 1.3
_SLOT_FIGURES = ("output_size", "reach", "gain", "scale")


def _norm(slots: Tensor) -> Tensor:
    return torch.linalg.vector_norm(slots, dim=(1, 2), keepdim=True)


def _gains_by_spectral_norm(layer: AffineLayer, biased: bool) -> bool:
    widths = layer.inputs + biased, layer.outputs
    return sum(widths) <= _SMALL * (2 if layer.convolution else 1) and min(widths) > _NARROW


class ClosedForm(Rule):
    """Each layer has a slot for each of its groups. `layout` is the frame that zeros pad them all to."""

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
        self.layers, self.layout, self.bias_group = layers, layout, bias_group
        dtype = working_dtype(layers[0].weight).to_real()
        names = [name for name, value in states[0].items() if torch.is_tensor(value)]
        # Laid out as the weights are, since a copy that transposes is ten times slower.
        by_columns = {"momentum": layers[0].transposed}
        stacked = {name: self._stack(name, dtype, by_columns.get(name, False)).flatten(0, 1) for name in names}
        self._momentum, self.pace = stacked["momentum"], states[0]["pace"]
        self.first_size, self.reach, self.gain, self.scale = (stacked[name] for name in _SLOT_FIGURES)
        self._sampled_size, self._first_norm = stacked["slope_size"], stacked["first_norm"]
        self.factors = StackFactors(layers, layout, states, stacked, trained_share)
        self.inputs, self.costates = self.factors.inputs, self.factors.costates
        gainful = [_gains_by_spectral_norm(layer, layout.biased) for layer in layers]
        self._gainful = self.factors.per_slot(gainful)[..., None] if any(gainful) else None
        self._workspace = Workspace(layers, layout.biased, self._momentum, scratches)

    @property
    def unmeasured(self) -> bool:
        return self.factors.unmeasured

    def sides(self) -> Wanted:
        return self.factors.sides()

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

    def slots_of(self, layer: AffineLayer) -> slice:
        start = self.layers.index(layer) * self.layout.groups
        return slice(start, start + self.layout.groups)

    def output_sizes(self) -> Tensor:
        """In root mean square, as A gives them."""
        squares = self.inputs.squares(self._workspace.weights())
        return squares.div_(self.factors.output_widths).sqrt_().nan_to_num_(0, 0, 0)

    def _swing(self, stride: Stride) -> tuple[Tensor, Tensor]:
        """Less its running mean, the gradient also shows where the run oscillates, and those directions are damped."""
        momentum = self.group["momentum"] ** stride.forgetting
        _, x, spare = self._workspace.buffers
        torch.add(self._workspace.gradient(keep=True), self._momentum, alpha=momentum - 1, out=x)
        # Over its largest entry, no product leaves float32's range.
        return x.div_(torch.abs(x, out=spare).amax((1, 2), keepdim=True).clamp_min_(tiny(x))), spare

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:
        self.factors.absorb(measured, stride, self._swing)

    def _caution(self, slope_size: Tensor, stride: Stride) -> Tensor:
        """Inputs that drift where A has not seen them swell the whitened slope, and the output's true move with it."""
        if stride.sampled and self.factors.renewed:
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
        widths = self.factors.input_widths, self.factors.output_widths
        shares = restraint(_norm(direction), _norm(weights), self.reach, widths, progress)
        if self.factors.head:
            shares[self.factors.head.slots] = 1
        self.reach.mul_(shares)
        return torch.mul(direction, shares, out=weights)

    def _shrunk(self, direction: Tensor, head: AffineLayer, *settings: float) -> Tensor:
        """The direction, with a pull toward zero on the weights of all but the head."""
        direction = self._workspace.buffers[1].copy_(direction)
        weights = self._workspace.weights(biases=False)
        size, inputs = _norm(weights), self.factors.input_widths - int(self.layout.biased)
        torch.where(self._first_norm == 0, size, self._first_norm, out=self._first_norm)
        shares = shrinkage(_norm(direction), size, self._first_norm, inputs, *settings)
        if head in self.layers:
            shares[self.slots_of(head)] = 0
        return weights.mul_(shares).add_(direction)

    def move(self, stride: Stride, share: float, head: AffineLayer | None) -> None:
        """Move each layer's output by up to the radius times its reach, in root mean square."""
        group, workspace = self.group, self._workspace
        if stride.feeding and not (self.factors.from_rows or self.unmeasured):
            self.factors.feed(*self._swing(stride))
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
        if from_scratch and head and is_due(stride) and self.factors.from_rows:
            direction = self._shrunk(direction, head, radius, momentum, stride.control.progress)
        # An entry with no gradient rests, as a pruned one must. So does a layer that rounding has left no size.
        direction.mul_(moving).nan_to_num_(0, 0, 0)
        if group["weight_decay"]:
            torch._foreach_mul_(self.weights, 1 - radius * stride.decaying * group["weight_decay"])
        workspace.add_to_weights(-radius, -bias_radius)
