"""Which parameters FastEMSA steps in which stack, which within a set, and which by the diagonal rule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer, find_affine_layers
from pontryagin.control.moments import Layout, layout_of
from pontryagin.control.recorder import working_dtype
from pontryagin.models.constraints import set_of
from pontryagin.optim.confined import ConfinedLayer, confined_layout, state_entries
from pontryagin.optim.diagonal import real_gradient
from pontryagin.optim.plan import Plan, PlanEntry
from pontryagin.optim.stack import Stack, new_layer_state

_MAX_STACK_ENTRIES = 2**22  # Larger stacks save no time, and their temporaries cost memory.
Groups = list[dict[str, Any]]
States = dict[Tensor, dict[str, Any]]


class Arrangement:
    """Covers the parameters that have a gradient now. A layer joins a stack once hooks have seen it run."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.layers: dict[Tensor, AffineLayer] = {layer.weight: layer for layer in find_affine_layers(model)}
        self.stacks: dict[Stack, tuple[int, int]] = {}  # With the group numbers of its weights and of its biases
        self.confined: dict[ConfinedLayer, int] = {}
        self.diagonal: list[tuple[Tensor, int]] = []
        self._numbers: dict[Tensor, int] = {}
        self._made_for: list[Any] | None = None

    def layout(self, layer: AffineLayer) -> Layout:
        if set_of(layer):
            return confined_layout(layer)
        return layout_of(layer, layer.bias is not None and layer.bias.requires_grad and layer.bias in self._numbers)

    def gradients(self) -> list[Tensor]:
        """One for each stack, each confined weight, and each other parameter, in that order."""
        rules: list[Stack | ConfinedLayer] = [*self.stacks, *self.confined]
        return [rule.gradient() for rule in rules] + [real_gradient(p) for p, _ in self.diagonal]

    def forget(self) -> None:
        self.stacks, self.confined, self._made_for = {}, {}, None

    def admit(self, layers: Iterable[AffineLayer], groups: Groups, states: States) -> bool:
        """Move newly seen layers from the diagonal rule to the closed form, and say whether there were any."""
        waiting = {parameter for parameter, _ in self.diagonal}
        new = [layer for layer in layers if layer.weight in waiting]
        for layer in new:
            states[layer.weight] = new_layer_state(layer, layout := self.layout(layer))
            if layout.biased and layer.bias is not None:
                states.pop(layer.bias, None)
        if new:
            self._made_for = None
            self.update(groups, states)
        return bool(new)

    def _number(self, groups: Groups) -> None:
        self._numbers = {parameter: number for number, group in enumerate(groups) for parameter in group["params"]}

    def update(self, groups: Groups, states: States) -> None:
        now: list[Any] = [(p.grad is None, p.requires_grad, p.dtype, p.device) for g in groups for p in g["params"]]
        now += map(set_of, self.layers.values())
        owned = all(states.get(rule.layer.weight) is rule.state for rule in self.confined)
        if now == self._made_for and owned and all(stack.owns(states) for stack in self.stacks):
            return
        self._made_for = now
        self._number(groups)
        for stack in self.stacks:
            stack.release()
        alike: dict[tuple[Any, ...], list[AffineLayer]] = {}
        stacked: set[Tensor | None] = set()
        self.confined = {}
        for weight, layer in self.layers.items():
            if not (weight_set := set_of(layer)):
                if "slope" in states.get(weight, ()):  # The layer was set free.
                    del states[weight]
            elif weight in self._numbers and weight.grad is not None:
                self.confined[ConfinedLayer(layer, weight_set, states[weight])] = self._numbers[weight]
                stacked.add(weight)
        for weight, number in self._numbers.items():
            if weight.grad is None or "input_moment" not in states.get(weight, ()):
                continue
            layout = self.layout(layer := self.layers[weight])
            if layout.biased != states[weight]["biased"]:  # The bias was frozen or unfrozen, so A changed shape.
                del states[weight]
                continue
            bias = layer.bias if layout.biased else None
            numbers = number, number if bias is None else self._numbers[bias]
            alike.setdefault((layout, numbers, weight.shape, weight.dtype, weight.device, layer.transposed), []).append(
                layer
            )
            stacked |= {weight, bias}
        self.stacks = {}
        for (layout, numbers, *_), layers in alike.items():
            most = max(1, _MAX_STACK_ENTRIES // layers[0].weight.numel())
            for start in range(0, len(layers), most):
                members, norm = layers[start : start + most], groups[numbers[0]]["norm"]
                self.stacks[Stack(members, [states[layer.weight] for layer in members], layout, norm)] = numbers
        self.diagonal = [(p, number) for p, number in self._numbers.items() if p.grad is not None and p not in stacked]

    def plan(self, groups: Groups, states: States) -> Plan:
        def diagonal(parameter: Tensor, reason: str) -> tuple[str, str, int]:
            return "diagonal", reason, (2 * parameter.numel() + 1) * working_dtype(parameter).itemsize

        self._number(groups)
        rules: dict[Tensor | None, tuple[str, str, int]] = {}
        for weight, layer in self.layers.items():
            if weight_set := set_of(layer):
                inputs = self.layout(layer).inputs
                entries = state_entries(layer)
                rules[weight] = (
                    "within a set",
                    f"{weight_set}, inputs {inputs}",
                    entries * working_dtype(weight).itemsize,
                )
            elif "mean" in states.get(weight, ()):
                rules[weight] = diagonal(weight, "hooks have not seen its layer run")
            elif weight in self._numbers and weight.requires_grad:
                layout = self.layout(layer)
                entries = layout.outputs.padded * layout.inputs.padded + 2
                entries += sum(2 * side.padded * side.size for side in (layout.inputs, layout.outputs))
                reason = f"inputs {layout.inputs}, outputs {layout.outputs}"
                rules[weight] = "closed form", reason, layout.groups * entries * working_dtype(weight).itemsize
                if layout.biased:
                    rules[layer.bias] = "closed form", "a last column of its weight", 0
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        plan = Plan()
        for parameter in dict.fromkeys([*names, *self._numbers]):
            if parameter in self._numbers and parameter.requires_grad:
                rule = rules.get(parameter) or diagonal(parameter, "not a plain dense or convolutional weight")
            else:
                rule = "frozen", "not in params" if parameter.requires_grad else "needs no gradient", 0
            plan.append(PlanEntry(names.get(parameter, "(outside the model)"), tuple(parameter.shape), *rule))
        return plan

    def restored(self, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        """A copy of a parameter's saved state, on its device and in its working precision."""
        if "momentum" in saved:
            layout = layout_of(layer, saved["biased"]) if (layer := self.layers.get(parameter)) else None
            fits = layout and saved["momentum"].shape == (layout.groups, layout.outputs.padded, layout.inputs.padded)
        elif "slope" in saved:
            layer = self.layers.get(parameter)
            fits = layer is not None and saved["slope"].shape == layer.as_matrices(parameter).shape
        else:
            fits = not saved or saved["mean"].shape[: parameter.ndim] == parameter.shape
        if not fits:
            raise ValueError(f"This state is another model's: it does not fit a parameter of {tuple(parameter.shape)}.")
        dtype = working_dtype(parameter).to_real()
        return {k: v.to(parameter.device, dtype, copy=True) if torch.is_tensor(v) else v for k, v in saved.items()}
