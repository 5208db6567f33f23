"""Layers of one shape, stepped together by batched matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pontryagin.control.layers import AffineLayer
from pontryagin.control.moments import Layout, Moments
from pontryagin.control.recorder import working_dtype
from pontryagin.maximisers.closed_form import input_scales, inverse_factor, maximise, unit_diagonal
from pontryagin.optim.pace import MIN_DAMPING, Pace

_INPUT_SHARE_OF_DAMPING = 0.3
_MEMORISING_ON_INPUTS, _MEMORISING_ON_COSTATES = 8, 2
_LAST_LAYER_SHARE = 0.4
_SMALL = 400  # Inputs plus outputs up to which the spectral norm gains more than it costs
_NARROW = 8
_STACKED = ("momentum", "input_moment", "costate_moment", "input_factor", "costate_factor", "output_size", "reach")


def new_layer_state(layer: AffineLayer, layout: Layout) -> dict[str, Any]:
    like: dict[str, Any] = {"dtype": working_dtype(layer.weight), "device": layer.weight.device}
    state: dict[str, Any] = {
        "samplings": 0,
        "biased": layout.biased,
        "momentum": torch.zeros(layout.groups, layout.outputs.padded, layout.inputs.padded, **like),
        "output_size": torch.zeros(layout.groups, 1, 1, **like),
        "reach": torch.ones(layout.groups, 1, 1, **like),
    }
    for name, side in (("input", layout.inputs), ("costate", layout.outputs)):
        identity = torch.eye(side.size, **like).repeat(layout.groups * side.blocks, 1, 1)
        state[f"{name}_moment"], state[f"{name}_factor"] = identity, identity.clone()
    return state


class Stack:
    """Owns the tensors of its layers' states, which become views of them. A group of a convolution is a slot."""

    def __init__(self, layers: list[AffineLayer], states: list[dict[str, Any]], layout: Layout, norm: str) -> None:
        self.layers, self.states, self.layout = layers, states, layout
        small = layout.inputs.width + layout.outputs.width <= _SMALL * (2 if layers[0].convolution else 1)
        self.spectral = (
            small and min(layout.inputs.width, layout.outputs.width) > _NARROW if norm == "auto" else norm == "spectral"
        )
        self.slots = len(layers) * layout.groups
        device, self.dtype = layers[0].weight.device, working_dtype(layers[0].weight)
        self.tensors = {name: torch.cat([s[name].to(device, self.dtype) for s in states]) for name in _STACKED}
        for name, tensor in self.tensors.items():
            for state, part in zip(states, tensor.chunk(len(layers)), strict=True):
                state[name] = part
        self._views = [state["momentum"] for state in states]
        self._damping: dict[str, Tensor] = {}

    def owns(self, states: dict[Tensor, dict[str, Any]]) -> bool:
        """False once something else, such as a trainer that moves state between devices, has replaced the views."""
        pairs = zip(self.layers, self._views, strict=True)
        return all(states.get(layer.weight, {}).get("momentum") is view for layer, view in pairs)

    def release(self) -> None:
        """Give each state its own tensors, so that a layer that rests does not hold the whole stack in memory."""
        for state in self.states:
            state.update({name: state[name].clone() for name in _STACKED if name in state})

    def gradient(self) -> Tensor:
        """A copy of the layers' gradients, with each bias as a last column."""
        layout = self.layout
        weights = torch.stack([layer.weight.grad for layer in self.layers])  # type: ignore[misc]
        weights = weights.mT if self.layers[0].transposed else weights
        gradient = weights.reshape(self.slots, layout.outputs.width, -1)
        if layout.biased:
            biases = [b.grad if b.grad is not None else torch.zeros_like(b) for b in self._biases()]
            gradient = torch.cat([gradient, torch.stack(biases).view(self.slots, -1, 1)], 2)
        padding = (0, layout.inputs.padded - layout.inputs.width, 0, layout.outputs.padded - layout.outputs.width)
        return (F.pad(gradient, padding) if any(padding) else gradient).to(self.dtype)

    def sizes(self, gradient: Tensor) -> Tensor:
        """The norms of the momentum and of `gradient`, with no square that could leave float32's range."""
        unit = gradient.abs().amax().clamp_min(torch.finfo(self.dtype).tiny)
        return torch.stack([(part / unit).norm() for part in (self.tensors["momentum"], gradient)]) * unit

    def _biases(self) -> list[Tensor]:
        return [layer.bias for layer in self.layers if layer.bias is not None]

    def absorb(self, measured: dict[AffineLayer, Moments], rate: float, pace: Pace, last: AffineLayer) -> None:
        """Average new moments in, and set the damping for the next call of `factorise`."""
        kept = self.tensors
        rates, moments = [], []
        for layer, state in zip(self.layers, self.states, strict=True):
            state["samplings"] += layer in measured
            rates.append(max(rate, 1 / state["samplings"]) if layer in measured else 0.0)
            unchanged = Moments(state["input_moment"], state["costate_moment"], state["output_size"][0, 0, 0])
            moments.append(measured.get(layer, unchanged))
        inputs, costates, sizes = (torch.stack(parts).view(len(moments), -1) for parts in zip(*moments, strict=True))
        costates = unit_diagonal(costates.view_as(kept["costate_moment"]), self.slots).view_as(costates)
        sound = (inputs.sum(1, keepdim=True) + costates.sum(1, keepdim=True) + sizes).isfinite()
        weights = sizes.new_tensor(rates)[:, None] * sound
        damping, memorising = pace.damping, pace.memorising(self.layout.inputs.width)
        on_inputs = _INPUT_SHARE_OF_DAMPING * damping + _MEMORISING_ON_INPUTS * memorising
        on_costates = damping + _MEMORISING_ON_COSTATES * memorising
        for name, new, amount in (("input", inputs, on_inputs), ("costate", costates, on_costates)):
            moment = kept[f"{name}_moment"]
            moment.view_as(new).lerp_(new.nan_to_num_(0, 0, 0), weights)
            self._damping[name] = moment.new_full(moment.shape[:1], max(MIN_DAMPING, amount))
        self._set_reach(sizes.nan_to_num_(0, 0, 0), weights > 0, pace, last)

    def _set_reach(self, sizes: Tensor, fresh: Tensor, pace: Pace, last: AffineLayer) -> None:
        """A layer with large outputs, as on unscaled data, needs a radius to match. Growth must not feed itself."""
        first, damping = self.tensors["output_size"].view(len(sizes), -1), pace.damping
        first.copy_(torch.where(fresh & (first == 0), sizes, first))
        units = torch.minimum(sizes, first).clamp_min_(1)
        if last in self.layers:
            # Its outputs have to grow to the targets' size, by no more than the error that is left. All of its
            # movement reaches the prediction, so on a noisy problem it takes shorter steps than the other layers.
            position, error = self.layers.index(last), max(damping, pace.hard_level) ** 0.5
            units[position] = (sizes[position] * error).clamp_min(1) * min(1, _LAST_LAYER_SHARE / damping**0.25)
        size_of_unit_move = ((1 + _INPUT_SHARE_OF_DAMPING * damping) * self.layout.outputs.width) ** 0.5
        reach = self.tensors["reach"].view_as(units)
        reach.copy_(torch.where(fresh, units * size_of_unit_move, reach))

    def factorise(self) -> Tensor:
        """Invert the moments. A block that fails keeps its last factor, and has more damping on the next call."""
        failures = []
        for name, damping in self._damping.items():
            moment, kept = self.tensors[f"{name}_moment"], self.tensors[f"{name}_factor"]
            scales = input_scales(moment, self.slots) if name == "input" else None
            factor, failed = inverse_factor(moment, damping, scales)
            torch.where(failed[:, None, None], kept, factor, out=kept)
            damping.mul_(1 + 9 * failed)
            failures.append(failed)
        return torch.cat(failures).any()

    def step(
        self, gradient: Tensor, size: Tensor, momentum: float, radius: float, decay: float, bias_radius: float
    ) -> None:
        """Move each layer's output by the radius, in root mean square. Overwrites `gradient` and `size`.

        `size` is each slot's norm of it. Where that is zero the layer rests, or old momentum would move it for ever.
        """
        kept, layout = self.tensors, self.layout
        torch.add(gradient, kept["momentum"], alpha=momentum, out=kept["momentum"])
        if not (radius or bias_radius):
            return
        slope = gradient.add_(kept["momentum"], alpha=momentum)
        move, square = maximise(slope, kept["costate_factor"], kept["input_factor"], self.spectral)
        # Rounding can leave no positive size to divide by; such a layer rests for this step.
        move.mul_(size.sign_().div_(square.sqrt_()).nan_to_num_(0, 0, 0).mul_(kept["reach"]))
        if layout.outputs.blocks > 1:
            move = move[:, : layout.outputs.width]
        weights = move.narrow(2, 0, layout.inputs.width - layout.biased)
        weights = weights.mT if self.layers[0].transposed else weights
        for layer, change in zip(self.layers, weights.reshape(-1, *self.layers[0].weight.shape).unbind(), strict=True):
            if decay:
                layer.weight.mul_(1 - radius * decay)
            layer.weight.sub_(change, alpha=radius)
        if layout.biased:
            changes = move.select(2, layout.inputs.width - 1).reshape(len(self.layers), -1)
            for bias, change in zip(self._biases(), changes.unbind(), strict=True):
                if bias.grad is not None:
                    bias.sub_(change, alpha=bias_radius)
