"""FastEMSA: every layer maximises a quadratic model of its augmented Hamiltonian, in closed form."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pontryagin.control.layers import AffineLayer
from pontryagin.control.recorder import Recorder
from pontryagin.optim.arrangement import Arrangement
from pontryagin.optim.attached import AttachedOptimizer
from pontryagin.optim.checks import check_model, check_not_negative, check_not_sharded, check_skips, spared_from_decay
from pontryagin.optim.confined import VECTOR_BOOST
from pontryagin.optim.diagonal import diagonal_step
from pontryagin.optim.pace import Pace
from pontryagin.optim.plan import Plan
from pontryagin.optim.ranks import process_group
from pontryagin.optim.sampling import Sampling, local_sampling, pooled_sampling
from pontryagin.optim.saved import progress_of, with_progress

DEFAULT_LR = 0.05
_FACTORISATION_ATTEMPTS = 7


class FastEMSA(AttachedOptimizer):
    """A drop-in for Adam: `FastEMSA(model)` in place of `Adam(model.parameters())`.

    Each dense or convolutional layer moves along (G + εI)⁻¹ M (A + εS)⁻¹, where M is minus its gradient with
    Nesterov momentum, and A and G are the second moments of its inputs and costates. Other parameters take Adam's rule.
    A layer that `constrain` has confined to a set maximises over that set.

    Args:
        model: The network. Hooks on its layers sample A and G, and go when the optimizer does.
        lr: How far a step may move each layer's output, in root mean square.
        momentum: The decay of the running sum of gradients.
        weight_decay: Decoupled, as in AdamW. Spares biases and normalisation parameters.
        norm: "rms" bounds the mean movement of a layer's output, "spectral" that of its worst direction.
            "auto" takes the second for small layers, where it is cheap.
        params: Parameters or parameter groups to train; all of the model's by default.
        distributed: Under `torch.distributed`, the ranks that hold replicas of the model: True for all of them,
            a process group, or False if this rank trains alone.

    Attributes:
        skipped_steps: Steps that changed nothing, because the gradient was not finite or the batch was empty.
        failed_factorisations: Refreshes that kept an old factor, because no damping made the new one work.
    """

    _CARRIED = ("_model", "distributed")

    def __init__(
        self,
        model: nn.Module,
        lr: float = DEFAULT_LR,
        *,
        momentum: float = 0.85,
        weight_decay: float = 0.0,
        norm: Literal["auto", "rms", "spectral"] = "auto",
        params: Iterable[Any] | None = None,
        distributed: "bool | dist.ProcessGroup" = True,
    ) -> None:
        check_model(model, "FastEMSA")
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "norm": norm}
        super().__init__(model.parameters() if params is None else params, defaults)
        self._model, self.distributed = model, distributed
        self._attach()

    def _attach(self) -> None:
        model = self._model
        self._arrangement = Arrangement(model)
        self._spared = spared_from_decay(model)
        self._recorder = Recorder(model, list(self._arrangement.layers.values()))
        weakref.finalize(self, self._recorder.remove)
        self._pace = Pace()
        self._last_layer: AffineLayer | None = None
        self.skipped_steps = self.failed_factorisations = self._skips_in_a_row = 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = {**self.defaults, **param_group}
        check_not_negative(**{name: settings[name] for name in ("lr", "momentum", "weight_decay")})
        if settings["momentum"] >= 1:
            raise ValueError(f"momentum must be below 1, not {settings['momentum']}.")
        if settings["norm"] not in ("auto", "rms", "spectral"):
            raise ValueError(f"norm must be 'auto', 'rms' or 'spectral', not {settings['norm']!r}.")
        super().add_param_group(param_group)

    @property
    def diagnostics(self) -> dict[str, float]:
        """Figures about the latest step, which `fit` adds to its history."""
        figures = {"damping": self._pace.damping, "skipped_steps": self.skipped_steps}
        if confined := self._arrangement.confined:
            entries = sum(rule.layer.weight.numel() for rule in confined)
            device = next(iter(confined)).layer.weight.device
            flips, zeros = torch.stack([rule.state["flips_and_zeros"].to(device) for rule in confined]).sum(0).tolist()
            figures |= {"flip_rate": flips / entries, "sparsity": zeros / entries}
        return figures

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        kind = next((p.device.type for group in self.param_groups for p in group["params"]), "cpu")
        with torch.no_grad(), torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext():
            self._step()
        self._recorder.begin_step(self._pace.sampling, self._pace.steps)
        return loss

    def _step(self) -> None:
        if not self._pace.steps:
            check_not_sharded(self._model, "FastEMSA")
        self._arrangement.update(self.param_groups, self.state)
        gradients = self._arrangement.gradients()
        if not gradients:
            return
        sizes = self._sizes(gradients)
        if not self._usable(sizes):
            self.skipped_steps += 1
            self._skips_in_a_row += 1
            check_skips(self._skips_in_a_row, (p for group in self.param_groups for p in group["params"]))
            return
        self._skips_in_a_row = 0
        if self._pace.sampling and (sampling := self._sample()):
            if self._arrangement.admit(sampling.moments, self.param_groups, self.state):
                sizes = self._sizes(gradients := self._arrangement.gradients())
            self._last_layer = sampling.last
            persistence, derivatives = self._persistence(gradients), self._recorder.follows_derivatives
            self._pace.observe(sampling.energy, sampling.raw_energy, sampling.rows, persistence, derivatives)
            self._pace.observe_hardest(sampling.energy + sampling.concentration)
            self._refresh(sampling)
        # Ranks may see different rows, and must all take the same step.
        rows = self._recorder.most_rows(self._last_layer) if self._last_layer else None
        share = 1 if process_group(self.distributed) else self._pace.share_of_batch(rows)
        self._move(gradients, sizes, share)
        self._pace.advance()

    def _sizes(self, gradients: list[Tensor]) -> list[Tensor]:
        """Summed magnitudes: one for each slot of a stack, each row of a confined weight, and each other parameter."""
        remaining = (gradient.abs() for gradient in gradients)
        return [
            *(next(remaining).sum((1, 2), keepdim=True) for _ in self._arrangement.stacks),
            *(next(remaining).sum(2, keepdim=True) for _ in self._arrangement.confined),
            *(magnitudes.sum() for magnitudes in remaining),
        ]

    def _usable(self, sizes: list[Tensor]) -> bool:
        total = float(torch.cat([size.to(sizes[0].device).flatten() for size in sizes]).sum())
        return math.isfinite(total) and (total > 0 or not self._recorder.saw_empty_batch)

    def _persistence(self, gradients: list[Tensor]) -> float:
        """The squared size of the momentum over that of the gradient, as it would be with a momentum of 0.9."""
        stacks = self._arrangement.stacks
        if not stacks or not (momentum := self.param_groups[next(iter(stacks.values()))[0]]["momentum"]):
            return math.nan
        sizes = [stack.sizes(own).to(gradients[0].device) for stack, own in zip(stacks, gradients, strict=False)]
        summed, latest = (math.hypot(*column) for column in torch.stack(sizes, 1).tolist())
        return (summed / latest) ** 2 * (1 - momentum**2) / (1 - 0.9**2) if latest else math.nan

    def _move(self, gradients: list[Tensor], sizes: list[Tensor], share: float) -> None:
        """Take `share` of a step."""
        groups, remaining = self.param_groups, iter(gradients if share == 1 else [share * g for g in gradients])
        radii = [float(group["lr"]) * self._pace.radius * share for group in groups]
        momenta = [group["momentum"] ** share for group in groups]
        stacks = self._arrangement.stacks
        for (stack, (number, bias_number)), size in zip(stacks.items(), sizes, strict=False):
            stack.step(
                next(remaining),
                size,
                momenta[number],
                radii[number],
                groups[number]["weight_decay"],
                radii[bias_number],
            )
        for (rule, number), size in zip(self._arrangement.confined.items(), sizes[len(stacks) :], strict=False):
            rule.step(next(remaining), size, radii[number], groups[number]["weight_decay"])
        for parameter, number in self._arrangement.diagonal:
            radius, decay = radii[number], groups[number]["weight_decay"]
            if parameter in self._spared:
                radius, decay = radius * (VECTOR_BOOST if self._arrangement.confined else 1), 0.0
            diagonal_step(parameter, next(remaining), self.state[parameter], momenta[number], radius, decay)

    def _sample(self) -> Sampling | None:
        if (group := process_group(self.distributed)) is not None:
            layers = [layer for weight, layer in self._arrangement.layers.items() if weight.grad is not None]
            return pooled_sampling(self._recorder, self._arrangement.layout, layers, group)
        return local_sampling(self._recorder, self._arrangement.layout)

    def _refresh(self, sampling: Sampling) -> None:
        rate = self._pace.averaging_rate(sampling.rows)
        for rule in self._arrangement.confined:
            if rule.layer in sampling.moments:
                rule.absorb(sampling.moments[rule.layer], rate)
        stacks = [
            stack for stack in self._arrangement.stacks if any(layer in sampling.moments for layer in stack.layers)
        ]
        for stack in stacks:
            stack.absorb(sampling.moments, rate, self._pace, sampling.last)
        for _ in range(_FACTORISATION_ATTEMPTS):
            if not stacks:
                return
            flags = [stack.factorise() for stack in stacks]
            failed = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
            stacks = [stack for stack, retry in zip(stacks, failed, strict=True) if retry]
        self.failed_factorisations += len(stacks)

    def plan(self) -> Plan:
        """Each parameter's rule, the reason for it, and its bytes of state. Before the first step it is a forecast."""
        return self._arrangement.plan(self.param_groups, self.state)

    def state_dict(self) -> dict[str, Any]:
        layers = list(self._arrangement.layers.values())
        progress = {
            "last_layer": layers.index(self._last_layer) if self._last_layer else None,
            "pace": asdict(self._pace),
            "follows_derivatives": self._recorder.follows_derivatives,
            "counters": [self.skipped_steps, self.failed_factorisations, self._skips_in_a_row],
        }
        return with_progress(super().state_dict(), "FastEMSA", progress)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        progress = progress_of(state_dict, "FastEMSA")
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        # The base class would cast state to each parameter's dtype, and bfloat16 cannot hold it.
        states = {
            parameter: self._arrangement.restored(parameter, state_dict["state"][number])
            for number, parameter in zip(numbers, parameters, strict=False)
            if number in state_dict["state"]
        }
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        self._pace = Pace(**copy.deepcopy(progress["pace"]))
        self.skipped_steps, self.failed_factorisations, self._skips_in_a_row = progress["counters"]
        self._arrangement.forget()
        self._last_layer = dict(enumerate(self._arrangement.layers.values())).get(progress["last_layer"])
        self._recorder.follows_derivatives = progress["follows_derivatives"]
        self._recorder.begin_step(self._pace.sampling, self._pace.steps)
