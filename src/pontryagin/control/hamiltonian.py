"""The Hamiltonian of a stage, and the conventions that the whole package keeps.

    state        x[n+1] = g(x[n], θ)
    Hamiltonian  H(x, p, θ) = p · g(x, θ) − R(θ)
    costate      p[N] = −∇Φ(x[N]),  p[n] = ∇ₓH(x[n], p[n+1], θ)
    augmented    H̃(θ) = H − ρ/2 ‖x[n+1] − g(x[n], θ)‖² − ρ/2 ‖p[n] − ∇ₓH(θ)‖²

Costates are per sample: minus the gradient of a mean loss, times the batch size. H and the two squared norms, the
feasibility errors, are means over samples. Samples lie along the first dimension.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.overrides import TorchFunctionMode

from pontryagin.control.kernels import differentiable_kernels, kernel_tolerance
from pontryagin.control.sweep import SweptCall

Regularizer = Callable[[dict[str, Tensor]], Tensor]
_NARROW = 12


class _NarrowProducts(TorchFunctionMode):
    """With few features, W·xᵀ on states stored feature by feature is several times faster than x·Wᵀ."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not F.linear or len(arguments) != 3 or arguments[0].ndim != 2 or arguments[1].ndim != 2:
            return function(*arguments, **keywords or {})
        x, weight, bias = arguments
        return (weight @ x.mT if bias is None else weight @ x.mT + bias[:, None]).mT


def _stack(tensors: list[Tensor]) -> Tensor:
    """A single tensor is viewed, so that it keeps its memory format."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _is_channels_last(x: Tensor) -> bool:
    """A 1×1 filter is contiguous in both formats, yet its strides decide that of the convolution's output."""
    return x.ndim == 4 and x.stride(1) == 1 and x.stride(3) == x.shape[1]


@dataclass
class SweptStage:
    module: nn.Module
    parameters: dict[str, Tensor]  # Those to train, each with a `.grad`
    decays: list[float]  # λ of each
    calls: list[SweptCall]

    def structure(self) -> Hashable:
        """Stages with equal structures compute the same function of their parameters, buffers and input."""
        parts = list(self.module.modules())
        on_cpu = self.calls[0].state.device.type == "cpu"
        # On a CPU, batching convolutions gains nothing.
        if any(call.random for call in self.calls) or (on_cpu and any(p.ndim > 2 for p in self.module.parameters())):
            return id(self)
        plain = (bool, int, float, str, tuple, type(None))
        settings = [
            (
                type(part),
                *((k, repr(v) if isinstance(v, plain) else id(v)) for k, v in vars(part).items() if k[0] != "_"),
            )
            for part in parts
        ]
        tensors = [*self.module.parameters(), *self.module.buffers(), *(call.state for call in self.calls)]
        return tuple(settings), tuple(self.parameters), tuple((t.shape, t.dtype, t.device) for t in tensors)


class Terms(NamedTuple):
    """One value for each stage. `gain` is the rise in H since the sweep."""

    gain: Tensor
    state_error: Tensor
    costate_error: Tensor


class Hamiltonians:
    """H̃(θ) − H̃(θ₀) for stages of one structure, as a function of their flat parameters, (stages, size).

    `gradient_scale` turns recorded gradients into those that `.grad` holds. H is divided by `unit` throughout.
    """

    def __init__(
        self, stages: list[SweptStage], regularizer: Regularizer | None, gradient_scale: float, unit: float
    ) -> None:
        self.stages, self.rho = stages, 0.0
        self._regularizer, self._unit = regularizer, unit
        first = stages[0]
        self._shapes = {name: parameter.shape for name, parameter in first.parameters.items()}
        self._channels_last = {name for name, p in first.parameters.items() if _is_channels_last(p)}
        self.start = self.flatten(lambda stage, name: stage.parameters[name].detach())
        self._decays = None
        if any(any(stage.decays) for stage in stages):
            self._decays = self.spread([stage.decays for stage in stages])
        fixed = [dict([*s.module.named_parameters(), *s.module.named_buffers()]) for s in stages]
        self._fixed = {k: torch.stack([f[k].detach() for f in fixed]) for k in fixed[0] if k not in self._shapes}
        calls = list(zip(*(stage.calls for stage in stages), strict=True))
        self._samples = sum(len(call.state) for call in first.calls)
        self._narrow = len(stages) > 1 and all(c.state.ndim == 2 and c.state.shape[1] <= _NARROW for c in first.calls)

        def stacked(tensors: list[Tensor]) -> Tensor:
            return _stack([t.mT for t in tensors]).mT if self._narrow and tensors[0].ndim == 2 else _stack(tensors)

        self._states = [stacked([call.state for call in same]) for same in calls]
        factor = -self._samples * gradient_scale / unit
        self._costates = [stacked([call.gradient for call in same]) * factor for same in calls]
        self._measure_start([_stack([call.output for call in same]) for same in calls])

    def flatten(self, tensor: Callable[[SweptStage, str], Tensor]) -> Tensor:
        rows = [tensor(stage, name).flatten() for stage in self.stages for name in self._shapes]
        return torch.cat(rows).view(len(self.stages), -1)

    def unflatten(self, theta: Tensor) -> dict[str, Tensor]:
        """Flat parameters, (stages, size), by name as (stages, *shape)."""
        parts = theta.split([shape.numel() for shape in self._shapes.values()], 1)
        return {
            k: part.reshape(len(theta), *shape) for (k, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def spread(self, values: list[list[float]]) -> Tensor:
        """One value for each parameter of each stage, repeated to (stages, size)."""
        sizes = torch.tensor([shape.numel() for shape in self._shapes.values()], device=self.start.device)
        return self.start.new_tensor(values).repeat_interleave(sizes, 1, output_size=self.start.shape[1])

    def _measure_start(self, recorded: list[Tensor]) -> None:
        theta = self.start.clone().requires_grad_()
        with torch.enable_grad():
            states, outputs = self._replay(theta)
            movable = [state for state in states if state.requires_grad]
            slope, *self._handed_back = torch.autograd.grad(
                outputs, [theta, *movable], self._costates, materialize_grads=True
            )
            penalty = self._penalty(theta)
            penalty_slope = torch.autograd.grad(penalty.sum(), theta)[0] if penalty.requires_grad else 0
        self._outputs, self._start_penalty = [output.detach() for output in outputs], penalty.detach()
        tolerance = kernel_tolerance(self.stages[0].module, recorded[0])
        errors = [
            (ours - theirs).norm() - tolerance * theirs.norm()
            for ours, theirs in zip(self._outputs, recorded, strict=True)
        ]
        self.reproduces_sweep = not (torch.stack(errors) > 0).any()

        # What the user added to the loss is in `.grad` but not in H. It enters as a linear term; since no feasibility
        # error need bound that term, the squared change in θ joins them for such a stage.
        wanted = self.flatten(lambda stage, name: stage.parameters[name].grad.to_dense()) / -self._unit  # type: ignore[union-attr]
        extra = wanted - slope / self._samples
        self._has_extra = extra.norm(dim=1) > tolerance * wanted.norm(dim=1)
        self._extra = extra * self._has_extra[:, None] if self._has_extra.any() else None
        self.start_slope = slope / self._samples - penalty_slope + (0 if self._extra is None else self._extra)

    def _replay(self, theta: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Run the stages on their recorded states, with the same dropout masks and on copies of their buffers."""
        first, named = self.stages[0], self.unflatten(theta)
        overwrites = any(call.may_overwrite_state for stage in self.stages for call in stage.calls)

        def run(tensors: dict[str, Tensor], state: Tensor) -> Tensor:
            return functional_call(first.module, tensors, state.clone() if overwrites else state)

        states = [state.detach().requires_grad_(state.is_floating_point()) for state in self._states]
        outputs = []
        for state, call in zip(states, first.calls, strict=True):
            tensors = named | {name: tensor.clone() for name, tensor in self._fixed.items()}
            # The costate error needs second derivatives.
            with differentiable_kernels(first.module), call.random.replayed() if call.random else nullcontext():
                if len(self.stages) > 1:
                    with _NarrowProducts() if self._narrow else nullcontext():
                        outputs.append(vmap(run)(tensors, state))
                else:
                    # Unlike indexing, `squeeze` has a derivative that copies nothing.
                    own = {name: tensor.squeeze(0) for name, tensor in tensors.items()}
                    own |= {name: own[name].to(memory_format=torch.channels_last) for name in self._channels_last}
                    outputs.append(run(own, state.squeeze(0))[None])
        return states, outputs

    def _penalty(self, theta: Tensor) -> Tensor:
        penalty = theta.new_zeros(len(theta)) if self._decays is None else (self._decays * theta.square()).sum(1) / 2
        if self._regularizer is not None:
            named = self.unflatten(theta)
            each = [self._regularizer({k: tensor[n] for k, tensor in named.items()}) for n in range(len(theta))]
            penalty = penalty + torch.stack(each)
        return penalty / self._unit

    def penalty_rise(self, theta: Tensor) -> Tensor:
        return self._penalty(theta) - self._start_penalty

    def _mean(self, left: list[Tensor], right: list[Tensor]) -> Tensor:
        sums = [(a * b).sum(tuple(range(1, a.ndim))) for a, b in zip(left, right, strict=True)]
        return sum(sums[1:], sums[0]) / self._samples if sums else self.start.new_zeros(len(self.start))

    def _sweep(self, theta: Tensor, errors: bool) -> tuple[list[Tensor], list[Tensor]]:
        """g(x, θ) and, if `errors`, ∇ₓH(θ)."""
        differentiable = torch.is_grad_enabled() and theta.requires_grad
        with torch.enable_grad():
            states, outputs = self._replay(theta)
            if not (errors and (movable := [state for state in states if state.requires_grad])):
                return outputs, []
            back = torch.autograd.grad(
                outputs, movable, self._costates, create_graph=differentiable, materialize_grads=True
            )
        return outputs, list(back)

    def _differences(self, outputs: list[Tensor], back: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return list(map(torch.sub, outputs, self._outputs)), list(map(torch.sub, back, self._handed_back))

    def _terms(self, theta: Tensor, moves: list[Tensor], changes: list[Tensor]) -> Terms:
        gain = self._mean(self._costates, moves)
        if self._decays is not None or self._regularizer is not None:
            gain = gain - self.penalty_rise(theta)
        if self._extra is not None:
            gain = gain + (self._extra * (theta - self.start)).sum(1)
        return Terms(gain, self._mean(moves, moves), self._mean(changes, changes))

    def terms(self, theta: Tensor) -> Terms:
        return self._terms(theta, *self._differences(*self._sweep(theta, errors=True)))

    def augmented(self, theta: Tensor, terms: Terms) -> Tensor:
        errors = terms.state_error + terms.costate_error
        if self._extra is not None:
            errors = errors + self._has_extra * (theta - self.start).square().sum(1)
        return terms.gain - self.rho / 2 * errors if self.rho else terms.gain

    def __call__(self, theta: Tensor) -> Tensor:
        return self.augmented(theta, self.terms(theta))

    @torch.enable_grad()
    def value_and_slope(self, theta: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        """A call's value, and a function that may be called once for its slope."""
        theta = theta.detach().requires_grad_()
        outputs, back = self._sweep(theta, errors=self.rho > 0)
        with torch.no_grad():
            moves, changes = self._differences(outputs, back)
        value = self.augmented(theta, self._terms(theta, moves, changes))

        def slope() -> Tensor:
            """As autograd would give it, with the outermost derivatives written out to save large temporaries."""
            pulls = [move.mul_(-self.rho).add_(costate) for move, costate in zip(moves, self._costates, strict=True)]
            pulls += [*(change.mul_(-self.rho) for change in changes), torch.full_like(value, self._samples)]
            ends = [(end, pull) for end, pull in zip([*outputs, *back, value], pulls, strict=True) if end.requires_grad]
            (total,) = torch.autograd.grad(
                [end for end, _ in ends], theta, [pull for _, pull in ends], materialize_grads=True
            )
            return total / self._samples

        return value.detach(), slope
