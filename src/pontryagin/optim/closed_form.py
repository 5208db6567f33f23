"""FastEMSA's rule for free matrices. Layers of one shape are stepped together."""

from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from pontryagin.control.layers import AffineLayer, working_dtype
from pontryagin.curvature.blocks import Layout, Side
from pontryagin.curvature.factor import Factor, diagonals, normalised, times_right, tiny, unit_diagonal
from pontryagin.curvature.moments import Moments
from pontryagin.maximisers.closed_form import maximise
from pontryagin.optim.rule import Group, Rule, State
from pontryagin.optim.step_control import MIN_DAMPING, Stride
from pontryagin.optim.workspace import Workspace

_INPUT_SHARE_OF_DAMPING = 0.3
_MEMORISING_ON_INPUTS, _MEMORISING_ON_COSTATES = 8.0, 2.0
_SMALL = 400  # Inputs plus outputs up to which the spectral norm gains more than it costs
_NARROW = 8
_FEEDING_RATE = 0.08
_MIX = 0.03  # The rate at which gradients feed moments that have rows
_INPUT_RANGE = 10.0  # How far from 1 the mean squared input may be put, where only gradients tell
_FACTORISATION_ATTEMPTS = 7
_UNMEASURED_REACH = 1e-3  # For a layer that joins between samplings, whose inputs may have any size
_KEPT_ENTRIES = 2**18  # A larger workspace is freed after each step.
_SLOT_FIGURES = ("output_size", "reach", "gain", "scale")


def new_closed_form_state(layout: Layout, dtype: torch.dtype, device: torch.device) -> State:
    like: dict[str, Any] = {"dtype": dtype, "device": device}
    state: State = {
        "samplings": 0,
        "feedings": 0,
        "biased": layout.biased,
        "momentum": torch.zeros(layout.groups, layout.outputs.padded, layout.inputs.padded, **like),
        "output_size": torch.zeros(layout.groups, 1, 1, **like),
        "gain": torch.zeros(layout.groups, 1, 1, **like),
        "scale": torch.ones(layout.groups, 1, 1, **like),
        "reach": torch.full((layout.groups, 1, 1), _UNMEASURED_REACH, **like),
    }
    for name, side in (("input", layout.inputs), ("costate", layout.outputs)):
        identity = torch.eye(side.size, **like).repeat(layout.groups * side.blocks, 1, 1)
        state[f"{name}_moment"], state[f"{name}_factor"] = identity, identity.clone()
    return state


def layout_in(state: State, layer: AffineLayer) -> Layout:
    """The blocks that a state was made with, which it keeps."""
    groups = len(state["momentum"])

    def side(width: int, moment: Tensor) -> Side:
        return Side(width, len(moment) // groups, moment.shape[-1])

    outputs = side(layer.weight.shape[layer.transposed] // groups, state["costate_moment"])
    return Layout(groups, outputs, side(layer.inputs + state["biased"], state["input_moment"]), state["biased"])


class ClosedForm(Rule):
    """Moments come from rows where the recorder has seen the layers run, and otherwise from their gradients."""

    def __init__(self, layers: list[AffineLayer], states: list[State], group: Group, bias_group: Group) -> None:
        super().__init__([layer.weight for layer in layers], states, group)
        self.layers, self.bias_group = layers, bias_group
        self.layout = layout = layout_in(states[0], layers[0])
        self.slots, self.dtype = len(layers) * layout.groups, working_dtype(layers[0].weight)
        self._biases = [layer.bias for layer in layers if layer.bias is not None] if layout.biased else []
        widths = layout.inputs.width, layout.outputs.width
        self._cheap = sum(widths) <= _SMALL * (2 if layers[0].convolution else 1) and min(widths) > _NARROW

        def stacked(name: str) -> Tensor:
            return self._stack(name, self.dtype).flatten(0, 1)

        self._momentum = stacked("momentum")
        self.first_size, self.reach, self.gain, self.scale = map(stacked, _SLOT_FIGURES)
        self.inputs = Factor(stacked("input_moment"), stacked("input_factor"), self.slots, scaled=True)
        self.costates = Factor(stacked("costate_moment"), stacked("costate_factor"), self.slots, scaled=False)

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace(self.layers, self.layout)

    def gather(self) -> Tensor:
        weights = [weight.grad.to_dense() if weight.grad.is_sparse else weight.grad for weight in self.weights]  # type: ignore[union-attr]
        biases = [torch.zeros_like(bias) if bias.grad is None else bias.grad for bias in self._biases]
        self._magnitudes = self._workspace.fill(weights, biases).abs()
        self._sizes = self._magnitudes.sum((1, 2))
        return self._sizes

    def norms(self) -> Tensor:
        """Of each slot's momentum and gradient, as (2, slots), with no square that could leave float32's range."""
        unit = self._sizes.view(-1, 1, 1).clamp_min(tiny(self._sizes))
        sizes = [
            torch.linalg.vector_norm(part / unit, dim=(1, 2)) for part in (self._momentum, self._workspace.matrices)
        ]
        return torch.stack(sizes) * unit.flatten()

    @property
    def unmeasured(self) -> bool:
        """Whether a layer has yet to meet a sampled step."""
        return not all(state["samplings"] or state["feedings"] for state in self.states)

    def slots_of(self, layer: AffineLayer) -> slice:
        start = self.layers.index(layer) * self.layout.groups
        return slice(start, start + self.layout.groups)

    def input_sizes(self) -> Tensor:
        return (self.inputs.mean_diagonal * self.layout.inputs.padded).sqrt_()[..., None]

    def output_sizes(self) -> Tensor:
        """In root mean square, as A gives them."""
        weights = Workspace(self.layers, self.layout).fill(self.weights, self._biases)
        squares = times_right(weights, self.inputs.moment).mul_(weights).sum((1, 2), keepdim=True)
        return squares.div_(self.layout.outputs.width).sqrt_().nan_to_num_(0, 0, 0)

    def size_of_unit_move(self, stride: Stride) -> float:
        """√tr(D (A + εS) Dᵀ) for a D that moves the output by 1."""
        return ((1 + _INPUT_SHARE_OF_DAMPING * stride.damping) * self.layout.outputs.width) ** 0.5

    def _rates(self, counter: str, rates: list[float]) -> Tensor:
        """Counts a sample for each layer with a rate, and gives each slot's. The first samples are averaged evenly."""
        for position, state in enumerate(self.states):
            if rates[position]:
                state[counter] += 1
                rates[position] = max(rates[position], 1 / state[counter])
        return self._for_slots(rates)

    def _for_slots(self, values: list[float]) -> Tensor:
        return self._momentum.new_tensor([[value] for value in values for _ in range(self.layout.groups)])

    def _feed(self, stride: Stride, mix: float) -> None:
        """Each side's moment from the gradient, with the other side whitened (Lin and others 2025).

        It is all that a layer without rows has, and is mixed into the moments of the others at the rate `mix`. Less its
        running mean, the gradient also shows where the run oscillates, and those directions are damped.
        """
        unseen = [not state["samplings"] for state in self.states]
        rates = self._rates("feedings", [_FEEDING_RATE * alone for alone in unseen]) if any(unseen) else mix
        momentum = self.group["momentum"] ** stride.forgetting
        x = normalised(self._workspace.matrices.add(self._momentum, alpha=momentum - 1))
        inputs = self.inputs.outer(x.mT, self.costates.left(x).mT).view(self.slots, -1)
        costates, size = self.costates.outer(self.inputs.right(x), x), self.inputs.mean_diagonal
        if any(unseen):
            alone = self._for_slots([float(alone) for alone in unseen])
            rates = rates + mix * (1 - alone)
            if self.layout.biased:
                # A bias's input is 1, which gives the others a scale. Within limits, since a bias may have no effect.
                own = diagonals(self.inputs.moment, self.slots)[:, self.layout.inputs.width - 1, None]
                change = ((size / own).clamp_(1 / _INPUT_RANGE, _INPUT_RANGE) / size).pow_(alone)
                self.inputs.moment.view(self.slots, -1).mul_(change)
                size = size * change
        self.inputs.absorb(inputs.mul_(size), rates)
        self.costates.absorb(costates, rates)

    def absorb(self, measured: dict[AffineLayer, Moments], stride: Stride) -> None:
        if any(fresh := [layer in measured for layer in self.layers]):
            rates = self._rates("samplings", [stride.averaging * seen for seen in fresh])
            kept = [(state["input_moment"], state["costate_moment"]) for state in self.states]
            samples = [measured.get(layer, own)[:2] for layer, own in zip(self.layers, kept, strict=True)]
            inputs, costates = map(torch.cat, zip(*samples, strict=True))
            self.inputs.absorb(inputs, rates)
            self.costates.absorb(unit_diagonal(costates, self.slots), rates)
        self._feed(stride, _MIX if stride.control.steps else 0.0)

    def dampings(self, stride: Stride) -> list[Tensor]:
        """For each block of A, and of G."""
        memorising = stride.control.memorising_by(self.layout.inputs.width)
        on_inputs = _INPUT_SHARE_OF_DAMPING * stride.damping + _MEMORISING_ON_INPUTS * memorising
        on_costates = stride.damping + _MEMORISING_ON_COSTATES * memorising
        return [
            factor.moment.new_full(factor.moment.shape[:1], max(MIN_DAMPING, amount))
            for factor, amount in ((self.inputs, on_inputs), (self.costates, on_costates))
        ]

    def move(self, stride: Stride, share: float) -> None:
        """Move each layer's output by the radius times its reach, in root mean square."""
        group, workspace = self.group, self._workspace
        if stride.feeding and not (self.unmeasured or all(state["samplings"] for state in self.states)):
            self._feed(stride, 0.0)
        momentum = group["momentum"] ** (stride.forgetting * share)
        gradient, magnitudes = workspace.matrices if share == 1 else workspace.matrices.mul_(share), self._magnitudes
        del self._magnitudes
        if gradient.numel() > _KEPT_ENTRIES:
            del self._workspace
        torch.add(gradient, self._momentum, alpha=momentum, out=self._momentum)
        radius, bias_radius = (float(own["lr"]) * stride.radius * share for own in (group, self.bias_group))
        if not (radius or bias_radius):
            return
        # Early on, the spectral norm stirs directions that the data does not pin down.
        gainful = self._cheap and stride.control.precise
        spectral = gainful if group["norm"] == "auto" else group["norm"] == "spectral"
        # Near a size of 1, no product leaves float32's range.
        slope = gradient.add_(self._momentum, alpha=momentum).div_(self._sizes.view(-1, 1, 1))
        direction, square = maximise(slope, self.costates, self.inputs, spectral)
        # An entry with no gradient rests, as a pruned one must. So does a layer that rounding has left no size.
        lengths = magnitudes.sign_().mul_(square.rsqrt_().mul_(self.reach))
        torch.mul(direction, lengths, out=workspace.matrices).nan_to_num_(0, 0, 0)
        if group["weight_decay"]:
            torch._foreach_mul_(self.weights, 1 - radius * group["weight_decay"])
        workspace.add_to(self.weights, -radius, self._biases, -bias_radius)


def factorise_all(stacks: list[ClosedForm], stride: Stride) -> int:
    """Invert every moment, with ten times the damping after each failure. Gives how many stacks still fail."""
    waiting = {stack: stack.dampings(stride) for stack in stacks}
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
            flags.append(torch.cat(failures).any().to(stacks[0].reach.device))
        waiting = dict(compress(waiting.items(), torch.stack(flags).tolist()))
    return len(waiting)
