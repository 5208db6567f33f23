"""Which rule steps each of FastEMSA's parameters, and which parameters share one."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer, find_affine_layers, working_dtype
from pontryagin.curvature.layout import USUAL_ROWS, Layout, frame_of, layout_of, share_frames
from pontryagin.models.attention import input_projections
from pontryagin.models.constraints import constrained_among, constraints_made, set_of, was_calibrated
from pontryagin.optim.checks import biases_and_norms
from pontryagin.optim.closed_form import ClosedForm
from pontryagin.optim.closed_form_state import fitted_layout, new_closed_form_state
from pontryagin.optim.confined import Confined, confined_layout, new_confined_state
from pontryagin.optim.diagonal import Diagonal, Role, new_diagonal_state
from pontryagin.optim.matrices import other_matrices
from pontryagin.optim.pretrained import Judge, paces
from pontryagin.optim.rule import FOLDED_BIAS, Group, Rule, State
from pontryagin.optim.workspace import Scratches

_MAX_STACK_ENTRIES = 2**21  # Larger stacks save no time, and their temporaries cost memory.
_FEW = 8  # Entries up to which a vector that belongs to no layer is taken for coefficients
States = dict[Tensor, State]


def _in_stacks(weights: list[Tensor]) -> list[list[Tensor]]:
    most = max(1, _MAX_STACK_ENTRIES // weights[0].numel())
    return [weights[start : start + most] for start in range(0, len(weights), most)]


def _trained_share(model: nn.Module, listed: Collection[Tensor]) -> float:
    trained = sum(weight.numel() for weight in listed if weight.requires_grad)
    every = {*listed, *(weight for weight in model.parameters() if not nn.parameter.is_lazy(weight))}
    return trained / sum(weight.numel() for weight in every) if trained else 1.0


class Arrangement:
    """`rules` cover the parameters that have a gradient now. One that has state keeps that state's rule and blocks."""

    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        self.model = model
        self.watched = find_affine_layers(model, every=True)
        self._watch_constrained(parameters)
        # The recorder finds these in the graph, if `F.linear` applies them.
        shaped = [p for p in model.parameters() if not nn.parameter.is_lazy(p) and p.ndim == 2 and p.numel()]
        others = other_matrices(model, shaped, {layer.weight for layer in self.watched}, {}).values()
        projections = {layer.weight: layer for layer in input_projections(model)}
        self.watched += [projections.get(layer.weight, layer) for layer in others if not layer.weight.is_complex()]
        self.rules: list[Rule] = []
        self.moving: dict[Tensor, AffineLayer | Role] = {}
        self._layers: dict[Tensor, AffineLayer] = {}
        self._groups: dict[Tensor, Group] = {}
        self._rows: dict[AffineLayer, int] = {}
        self._made_for: list[Any] | None = None
        self._constrained: list[AffineLayer] = []
        self._biases: list[Tensor] = []
        self._trained_share = 1.0

    @property
    def closed_forms(self) -> list[ClosedForm]:
        return [rule for rule in self.rules if isinstance(rule, ClosedForm)]

    @property
    def confined(self) -> list[Confined]:
        return [rule for rule in self.rules if isinstance(rule, Confined)]

    @property
    def last_listed(self) -> AffineLayer | None:
        weights = [*self.moving, *(weight for weight in self.model.parameters() if weight in self.moving)]
        return next((kind for kind in map(self.moving.get, reversed(weights)) if isinstance(kind, AffineLayer)), None)

    def _watch_constrained(self, parameters: list[Tensor]) -> list[AffineLayer]:
        """Constrained layers outside the model, which would otherwise be stepped out of their sets."""
        known = {layer.weight for layer in self.watched}
        found = constrained_among(parameter for parameter in parameters if parameter not in known)
        self.watched += found
        return found

    def survey(self, groups: list[Group], states: States) -> list[Tensor]:
        """Take in parameters that are new or were lazy. Gives all that have entries."""
        listed = [(p, group) for group in groups for p in group["params"] if not nn.parameter.is_lazy(p)]
        self._groups = {parameter: group for parameter, group in listed if parameter.numel()}
        self._layers = {layer.weight: layer for layer in self.watched}
        self._layers |= other_matrices(self.model, list(self._groups), self._layers, states)
        return list(self._groups)

    def layout(self, layer: AffineLayer, states: States) -> Layout:
        if set_of(layer):
            return confined_layout(layer.matrices_shape)
        biased = layer.bias is not None and layer.bias.requires_grad and layer.bias in self._groups
        state = states.get(layer.weight, {})
        # Freezing or freeing a bias changes the shape of A, and an optimizer with no model may have cut other sides.
        if state.get("biased") == biased and (kept := fitted_layout(state, layer.outputs, layer.inputs)):
            return kept
        return layout_of(layer, biased, self._rows.get(layer) or USUAL_ROWS)

    def assign(self, weights: list[Tensor], states: States) -> dict[Tensor, AffineLayer | Role]:
        """Each weight's layer, or its role under Adam's rule. A bias that moves with its layer is left out."""
        layers = {
            weight: layer
            for weight in weights
            if (layer := self._layers.get(weight)) and (set_of(layer) or "mean" not in states.get(weight, ()))
        }
        vector = Role.BESIDE_SETS if any(map(set_of, layers.values())) else Role.VECTOR
        of_layers = biases_and_norms(self.model) | {layer.bias for layer in self._layers.values()}
        carried = {layer.bias for layer in layers.values() if self.layout(layer, states).biased}

        def role(weight: Tensor) -> Role:
            if weight in of_layers:
                return vector
            return Role.WEIGHT if weight.ndim > 1 else Role.COEFFICIENT if weight.numel() <= _FEW else vector

        return {weight: layers.get(weight) or role(weight) for weight in weights if weight not in carried}

    def _conditions(self, groups: list[Group]) -> list[Any]:
        """All that the rules were chosen by. It is read on every step, and each of a tensor's attributes costs time."""
        now: list[Any] = [constraints_made(), *map(set_of, self._constrained), [b.requires_grad for b in self._biases]]
        for group in groups:
            own = group["params"]
            now += id(group), [*map(id, own)], [p.grad is None or (p.dtype, p.device) for p in own]
        return now

    def is_current(self, groups: list[Group], states: States) -> bool:
        return self._conditions(groups) == self._made_for and all(rule.owns(states) for rule in self.rules)

    def update(
        self, groups: list[Group], states: States, rows_seen: Callable[[list[AffineLayer]], list[int]], judge: Judge
    ) -> list[AffineLayer]:
        """Choose the rules anew. Gives the layers that are newly watched."""
        found = self._watch_constrained([p for group in groups for p in group["params"]])
        for rule in self.rules:
            rule.release()
        self.moving = self.assign([p for p in self.survey(groups, states) if p.grad is not None], states)
        calibrated = any(was_calibrated(layer) for layer in self.watched if layer.weight in self.moving)
        new = [weight for weight in self.moving if not states.get(weight)]
        joining = paces(new, list(self._groups), self.model, judge, calibrated)
        layers = [layer for layer in self.watched if layer.weight in joining]
        self._rows |= zip(layers, rows_seen(layers), strict=True)
        alike: dict[tuple[Any, ...], list[Tensor]] = {}
        for weight in self.moving:
            shared = id(self._groups[weight]), weight.dtype, weight.device
            alike.setdefault((*shared, *self._prepare(weight, states, joining.get(weight, 1.0))), []).append(weight)
        self._constrained = list(filter(set_of, self.watched))
        self._trained_share = _trained_share(self.model, self._groups)
        scratches: Scratches = {}
        self.rules = [rule for weights in alike.values() for rule in self._rules_for(weights, states, scratches)]
        kinds = self.moving.values()
        self._biases = [kind.bias for kind in kinds if isinstance(kind, AffineLayer) and kind.bias is not None]
        self._made_for = self._conditions(groups)
        return found

    def _prepare(self, weight: Tensor, states: States, pace: float) -> tuple[Any, ...]:
        """Give the weight the state that its rule needs. Returns what weights must share to be stepped together."""
        kind, state = self.moving[weight], states.get(weight, {})
        if isinstance(kind, Role):
            state = states[weight] = state if "mean" in state else new_diagonal_state(weight, pace)
            return kind, weight.shape, state["steps"], state["weight"]
        if set_of(kind):
            states[weight] = state if "slope" in state else new_confined_state(kind.matrices_shape, weight.device, pace)
            return (kind,)
        layout = self.layout(kind, states)
        if "momentum" not in state or fitted_layout(state, kind.outputs, kind.inputs) != layout:
            states[weight] = new_closed_form_state(
                layout, working_dtype(weight).to_real(), weight.device, state.get("pace", pace)
            )
        if layout.biased:
            states[kind.bias] = dict(FOLDED_BIAS)  # type: ignore[index]
        traits = layout.biased, kind.transposed, kind.table, bool(kind.modules)
        return id(self._bias_group(kind)), *traits, *map(states[weight].get, ("pace", "token_steps"))

    def _bias_group(self, layer: AffineLayer) -> Group:
        return self._groups[layer.bias if layer.bias in self._groups else layer.weight]

    def _rules_for(self, alike: list[Tensor], states: States, scratches: Scratches) -> Iterator[Rule]:
        kind, group = self.moving[alike[0]], self._groups[alike[0]]
        if isinstance(kind, Role):
            for weights in _in_stacks(alike):
                yield Diagonal(weights, [states[weight] for weight in weights], group, kind)
        elif weight_set := set_of(kind):
            yield Confined(kind, weight_set, states[kind.weight], group, self._constrained.index(kind))
        else:
            layouts = {weight: self.layout(self._layers[weight], states) for weight in alike}
            for positions in share_frames([*layouts.values()]):
                for weights in _in_stacks([alike[position] for position in positions]):
                    layers, own = [self._layers[w] for w in weights], [states[w] for w in weights]
                    frame = frame_of(layouts[w] for w in weights)
                    yield ClosedForm(layers, frame, own, group, self._bias_group(kind), scratches, self._trained_share)
