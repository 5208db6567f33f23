"""The method of successive approximations, basic and extended (Li, Chen, Tai and E, JMLR 2018)."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pontryagin.control.hamiltonian import Hamiltonians, Regularizer, SweptStage
from pontryagin.control.replay import RandomState, device_of, undisturbed
from pontryagin.control.stages import Stages, find_stages, names_of
from pontryagin.control.sweep import Sweep
from pontryagin.control.tensors import widest_float
from pontryagin.maximisers.lbfgs import maximise_lbfgs
from pontryagin.maximisers.line import lowest_along
from pontryagin.optim.attached import AttachedOptimizer
from pontryagin.optim.checks import (
    check_model,
    check_not_constrained,
    check_not_negative,
    check_skips,
    spared_from_decay,
)
from pontryagin.optim.group_options import check_group
from pontryagin.optim.ranks import process_group
from pontryagin.optim.saved import progress_of, with_progress
from pontryagin.optim.stagewise import Proposal, StageSolver

Maximiser = Callable[[Hamiltonians, Tensor], Tensor]

_FIRST_RHO = 30.0
_RHO_RANGE = 1e-4, 1e10
_ATTEMPTS = 6
_NEGLIGIBLE = 0.05  # Of the mean stage's rise in H̃ on the last step
_FIRST_REACH, _REACH_RANGE = 0.5, (0.05, 4.0)  # Of an extrapolation, in lengths of the last two steps


class EMSA(AttachedOptimizer):
    """Every stage maximises its augmented Hamiltonian H̃, independently of the others.

    Args:
        model: The network.
        rho: The weight of the two feasibility errors. "auto" adapts it, and undoes any step that raises the loss,
            which needs `step(closure)`. A number fixes it, for the loss at the scale it has.
        lr: The share of the way to the maximiser that a step goes.
        stages: Modules from tensor to tensor, or their names. By default the children of an `nn.Sequential`.
        weight_decay: λ in R = λ/2 ‖W‖². Spares biases and normalisation parameters.
        regularizer: A further R, as a function of one stage's parameters by name.
        iterations: L-BFGS iterations for each maximisation.
        perturbation: L-BFGS starts from θ plus uniform noise of this size. The authors use 0.005.
        extrapolate: While the batch stays the same, search on along the last two steps, for three more calls of the
            closure. Only with rho="auto" and no `maximiser`. False gives the published iteration.
        maximiser: Replaces L-BFGS. `maximiser(hamiltonian, start)` takes and returns flat parameters of shape
            (stages, size); `hamiltonian(theta)` is each stage's rise in H̃.
        batched: Solve stages of one structure together.
        params: Parameters or parameter groups to train; all of the model's by default.
        distributed: Under `torch.distributed`, the ranks that share out the stages, all given the same batches:
            True for all of them, a process group, or False if this rank trains alone.

    Attributes:
        diagnostics: The latest step's ρ, gain in H and feasibility errors, and counts of rejected and skipped steps.
    """

    _CARRIED = (
        "_model",
        "_method",
        "_stages",
        "_spared",
        "_regularizer",
        "_maximiser",
        "_iterations",
        "_perturbation",
        "_batched",
        "_extrapolates",
        "adaptive",
        "distributed",
    )

    def __init__(
        self,
        model: nn.Module,
        rho: float | Literal["auto"] = "auto",
        *,
        lr: float = 1.0,
        stages: Stages = None,
        weight_decay: float = 0.0,
        regularizer: Regularizer | None = None,
        iterations: int = 10,
        perturbation: float = 0.0,
        extrapolate: bool = True,
        maximiser: Maximiser | None = None,
        batched: bool = True,
        params: Iterable[Any] | None = None,
        distributed: "bool | dist.ProcessGroup" = True,
    ) -> None:
        self._method = type(self).__name__
        check_model(model, self._method)
        if isinstance(rho, str) and rho != "auto":
            raise ValueError(f"rho must be a number or 'auto', not {rho!r}.")
        if iterations < 1:
            raise ValueError(f"iterations must be at least 1, not {iterations}.")
        self.adaptive, self.rho = (True, _FIRST_RHO) if rho == "auto" else (False, float(rho))
        check_not_negative(rho=self.rho, lr=lr, weight_decay=weight_decay, perturbation=perturbation)
        modules = [stage for stage in dict.fromkeys(find_stages(model, stages)) if list(stage.parameters())]
        self._stages = dict(zip(modules, names_of(model, modules), strict=True))
        self._model, self._spared, self.distributed = model, spared_from_decay(model), distributed
        super().__init__(model.parameters() if params is None else params, {"lr": lr, "weight_decay": weight_decay})
        check_not_constrained(model, self.param_groups, self._method)
        self._regularizer, self._maximiser = regularizer, maximiser
        self._iterations, self._perturbation, self._batched = iterations, perturbation, batched
        self._extrapolates = extrapolate and self.adaptive and maximiser is None  # It could leave a maximiser's set.
        self._attach()

    def _attach(self) -> None:
        self._solver, self._sweep = StageSolver(self._batched), Sweep(self._stages)
        weakref.finalize(self, self._sweep.remove)
        self.steps = self.rejected_steps = self.skipped_steps = self._skips_in_a_row = 0
        self._latest: dict[str, float] = {}
        self._reach, self._last_loss = _FIRST_REACH, math.inf
        self._usual_gain = 0.0  # A stage's rise in H̃, times ρ, to which it is roughly inverse

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(param_group, self)
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # A group that is refused must not stay.
        owners = Counter(parameter for stage in self._stages for parameter in stage.parameters())
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._model.named_parameters()}
        for parameter in (p for p in group["params"] if p.requires_grad):
            if parameter not in names:
                raise ValueError(
                    f"{self._method} cannot train a parameter outside the model, which is in no stage's Hamiltonian. "
                    "Make it a parameter of a stage, give it to a second optimizer, or use FastEMSA."
                )
            if owners[parameter] != 1 or parameter.dtype not in (torch.float32, torch.float64):
                fault = (
                    f"belongs to {owners[parameter]} stages, not one"
                    if owners[parameter] != 1
                    else f"is {parameter.dtype}, not float32 or 64"
                )
                raise ValueError(
                    f"{self._method} cannot train {names[parameter]}: it {fault}. "
                    "Change stages= or params=, or use FastEMSA."
                )
        self.param_groups.append(group)

    @property
    def diagnostics(self) -> dict[str, float]:
        return {**self._latest, "rejected_steps": self.rejected_steps, "skipped_steps": self.skipped_steps}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        try:
            return self._sweep_and_step(closure)
        finally:
            self._sweep.tape.abandon_running()

    def _sweep_and_step(self, closure: Callable[[], Any] | None) -> Any:
        for group in self.param_groups:
            check_group(group, self)
        if self.adaptive and closure is None:
            raise ValueError(
                "rho='auto' checks each step against the loss, so call step(closure) with a function that zeroes the "
                "gradients, computes the loss, calls backward and returns the loss. Or give rho a number, or use fit."
            )
        loss, random = None, RandomState(device_of(self._model))
        earlier = {call for calls in self._sweep.calls.values() for call in calls}
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self.adaptive and any(earlier.intersection(calls) for calls in self._sweep.calls.values()):
            raise ValueError(
                "rho='auto' judges a step by the closure's loss, but `.grad` holds earlier batches too. Zero the "
                "gradients and accumulate inside the closure, or give rho a number."
            )

        def loss_again() -> float:
            assert closure is not None
            gradients = {parameter: parameter.grad for parameter in self._model.parameters()}
            for parameter in gradients:
                parameter.grad = None
            with undisturbed(self._model), random.replayed(), torch.enable_grad():
                value = closure()
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            return float(value.detach() if isinstance(value, Tensor) else value)

        with torch.no_grad(), self._sweep.paused():
            try:
                self._step(loss, loss_again)
            finally:
                self._sweep.clear()
        return loss

    def _swept_stages(self) -> list[SweptStage]:
        groups = {parameter: group for group in self.param_groups for parameter in group["params"]}
        swept = []
        for stage, name in self._stages.items():
            trained: dict[str, Tensor] = {
                k: p for k, p in stage.named_parameters() if p in groups and p.grad is not None and p.numel()
            }
            if stage in self._sweep.calls and trained:
                decays = [0.0 if p in self._spared else groups[p]["weight_decay"] for p in trained.values()]
                swept.append(SweptStage(stage, trained, decays, self._sweep.calls[stage]))
            elif any(p.grad is not None and p.grad.any() for p in trained.values()):
                raise ValueError(
                    f"Stage {name!r} has a gradient but no costate, so {self._method} cannot train it. Call backward "
                    "on a loss of its output before each step. A loss of input derivatives alone needs FastEMSA."
                )
        return swept

    def _step(self, loss: Any, loss_again: Callable[[], float]) -> None:
        if not (stages := self._swept_stages()):
            return
        # A stage with no outputs has costates of no size.
        swept = (calls for calls in self._sweep.calls.values() if any(call.gradient.numel() for call in calls))
        terminal = next(swept, stages[0].calls)
        gradients = torch.cat([call.gradient.flatten() for call in terminal]).cpu().double()
        rescaling = self._sweep.rescaling()
        size = float(gradients.square().mean().sqrt()) * sum(len(call.state) for call in terminal) * rescaling
        total = torch.stack([p.grad.sum() for s in stages for p in s.parameters.values()]).sum()  # type: ignore[union-attr]
        group = process_group(self.distributed)
        if not self._agreed(size + 0 * float(total), group):
            self.skipped_steps += 1
            self._skips_in_a_row += 1
            check_skips(self._skips_in_a_row, self._model.parameters())
            return
        self._skips_in_a_row = 0
        shares = {parameter: float(g["lr"]) for g in self.param_groups for parameter in g["params"]}
        if not any(shares.values()):
            return
        unit = size if self.adaptive and size else 1.0
        problems = self._solver.pose(stages, lambda same: Hamiltonians(same, self._regularizer, rescaling, unit), group)
        for problem in problems:
            if not problem.reproduces_sweep:
                raise ValueError(
                    f"Stage {self._stages[problem.stages[0].module]!r} gave another output when run again on the same "
                    f"input, which {self._method} relies on. Run it without autocast and hidden state, or use FastEMSA."
                )
        before = {p: p.detach().clone() for stage in stages for p in stage.parameters.values()}
        for _ in range(_ATTEMPTS):
            for problem in problems:
                problem.rho = self.rho
            proposal = self._solver.solve(stages, problems, self._maximise, shares, group)
            self._assign(proposal.values)
            self._report(proposal, unit)
            if not self.adaptive:
                break
            old, new = self._leaders(float(loss), group), self._leaders(loss_again(), group)
            if self._judge(old - new, proposal, unit):
                self._usual_gain = proposal.augmented_gain * self._latest["rho"] / len(stages)
                if self._extrapolates:
                    same_batch, self._last_loss = math.isclose(old, self._last_loss, rel_tol=1e-6), new
                    if same_batch:
                        self._extrapolate(problems, proposal, shares, loss_again, unit)
                    self.state.clear()
                    self.state.update({parameter: {"previous": value} for parameter, value in before.items()})
                break
            self._assign(before)
            self.rejected_steps += 1
        self.steps += 1

    def _extrapolate(
        self,
        problems: list[Hamiltonians],
        proposal: Proposal,
        shares: dict[Tensor, float],
        loss_again: Callable[[], float],
        unit: float,
    ) -> None:
        """The method of parallel tangents (Shah and others 1964): two steps zigzag, and their sum does not."""
        ends, group, losses = proposal.values, process_group(self.distributed), {0.0: self._last_loss}
        ways = {p: shares[p] * (end - self.state.get(p, {}).get("previous", end)) for p, end in ends.items()}

        def go(reach: float) -> None:
            self._assign({p: end.add(ways[p], alpha=reach) for p, end in ends.items()})

        def objective(reach: float) -> float:
            go(reach)
            losses[reach] = self._leaders(loss_again(), group)
            rise = next(iter(ends)).new_zeros(())
            for problem in problems:
                rise += problem.penalty_rise(problem.flatten(lambda stage, name: stage.parameters[name])).sum()
            if group is not None:
                dist.all_reduce(rise, group=group)
            return losses[reach] + unit * float(rise)

        go(best := lowest_along(objective, self._last_loss + unit * proposal.penalty_rise, self._reach))
        self._reach = min(max((self._reach + best) / 2, _REACH_RANGE[0]), _REACH_RANGE[1])
        self._last_loss = losses[best]

    def _agreed(self, size: float, group: "dist.ProcessGroup | None") -> bool:
        """Whether the sweep is finite on every rank. Ranks that were given different batches are refused."""
        if group is None:
            return math.isfinite(size)
        sizes = torch.tensor([size, -size], device=device_of(self._model)).nan_to_num(math.inf, math.inf, math.inf)
        dist.all_reduce(sizes, dist.ReduceOp.MAX, group)
        largest, smallest = float(sizes[0]), -float(sizes[1])
        if math.isfinite(largest) and not math.isclose(largest, smallest, rel_tol=1e-6):
            raise ValueError(
                f"{self._method} shares out stages, not data: give every rank the same model and batches, without DDP."
            )
        return math.isfinite(largest)

    def _leaders(self, value: float, group: "dist.ProcessGroup | None") -> float:
        """The first rank's value, since rounding that differs between ranks must not part their ways."""
        if group is None:
            return value
        device = device_of(self._model)
        shared = torch.tensor(value, dtype=widest_float(device), device=device)
        dist.broadcast(shared, group=group, group_src=0)
        return float(shared)

    @staticmethod
    def _assign(values: dict[Tensor, Tensor]) -> None:
        for parameter, value in values.items():
            parameter.copy_(value)

    def _report(self, proposal: Proposal, unit: float) -> None:
        self._latest = {
            "rho": self.rho,
            "gain": proposal.gain * unit,
            "state_error": proposal.state_error,
            "costate_error": proposal.costate_error * unit**2,
        }

    def _judge(self, loss_fall: float, proposal: Proposal, unit: float) -> bool:
        """Adapt ρ to how much of the promised gain was real, and say whether the step stands."""
        fall = loss_fall / unit - proposal.penalty_rise
        if not proposal.augmented_gain:  # No stage moved.
            factor, stands = 0.5, True
        elif fall >= 0:
            ratio = fall / proposal.augmented_gain
            factor, stands = (0.7 if ratio > 1 else 1.0 if ratio > 0.25 else 1.5), True
        else:
            factor, stands = 4.0, False
        self.rho = min(max(self.rho * factor, _RHO_RANGE[0]), _RHO_RANGE[1])
        return stands

    def _maximise(self, problem: Hamiltonians) -> Tensor:
        if self._maximiser is not None:
            return self._maximiser(problem, problem.start.clone())
        first_scale = 1 / problem.rho if problem.rho else math.inf
        if self._perturbation:
            start = problem.start + torch.stack([self._noise(s, problem.start[0]) for s in problem.stages])
            return maximise_lbfgs(problem.value_and_slope, start, self._iterations, first_scale)
        at_start = problem.start.new_zeros(len(problem.start)), lambda: problem.start_slope
        # Max pooling and ReLU make the costate error jump, so that a stage can spend all its trials on next to nothing.
        negligible = _NEGLIGIBLE * self._usual_gain / problem.rho if self.adaptive else 0.0
        return maximise_lbfgs(
            problem.value_and_slope, problem.start, self._iterations, first_scale, at_start, negligible
        )

    def _noise(self, stage: SweptStage, like: Tensor) -> Tensor:
        seed = self.steps * len(self._stages) + list(self._stages).index(stage.module)
        uniform = torch.rand(len(like), generator=torch.Generator().manual_seed(seed), dtype=like.dtype, device="cpu")
        return ((2 * uniform - 1) * self._perturbation).to(like.device)

    def state_dict(self) -> dict[str, Any]:
        counters = [self.steps, self.rejected_steps, self.skipped_steps, self._skips_in_a_row]
        progress = {"rho": self.rho, "counters": counters, "extrapolation": [self._reach, self._last_loss]}
        progress["usual_gain"] = self._usual_gain
        # As the first hook, so that the user's hooks see all of the state.
        with self.register_state_dict_post_hook(lambda _, saved: with_progress(saved, self._method, progress), True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        progress: dict[str, Any] = {}

        def restore(_: Any) -> None:
            self.steps, self.rejected_steps, self.skipped_steps, self._skips_in_a_row = progress["counters"]
            self.rho = progress["rho"]
            self._reach, self._last_loss = progress.get("extrapolation", (_FIRST_REACH, math.inf))
            self._usual_gain = progress.get("usual_gain", 0.0)

        # Read after the user's hooks have changed the state, and restored before they look at the result.
        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: progress.update(progress_of(saved, self._method))),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)


class MSA(EMSA):
    """The classical method: every stage maximises H itself.

    It converges where the regulariser outweighs the loss's curvature, and can diverge elsewhere.

    Args:
        model: The network.
        **options: The keywords of `EMSA`, less `rho`. `extrapolate` has no effect.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, 0.0, **options)
