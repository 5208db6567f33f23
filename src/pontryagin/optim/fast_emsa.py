"""FastEMSA: every layer maximises a quadratic model of its augmented Hamiltonian, in closed form."""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pontryagin.control.joining import together
from pontryagin.optim.arrangement import Arrangement
from pontryagin.optim.attached import AttachedOptimizer
from pontryagin.optim.checks import any_sharded, check_not_negative, check_skips, left_out_by_deepxde
from pontryagin.optim.fast_state import as_saved, check_same_place, fitted_state, saved_progress
from pontryagin.optim.group_options import check_group
from pontryagin.optim.plan import Plan, plan_of
from pontryagin.optim.pool import Pool
from pontryagin.optim.precision import full_precision
from pontryagin.optim.ranks import Ranks, Sampling, process_group
from pontryagin.optim.reach import set_reaches
from pontryagin.optim.readings import agreement_of, dearness_of, take_readings
from pontryagin.optim.replicas import Replicas
from pontryagin.optim.rule import Gradients, dense_gradient
from pontryagin.optim.stack_factors import factorise_all
from pontryagin.optim.step_control import Control, Stride, steer

DEFAULT_LR = 0.04
_HEADROOM = 1e4  # The momentum sums many gradients, and must not overflow.


class FastEMSA(AttachedOptimizer):
    """A drop-in for Adam: `FastEMSA(model)` in place of `Adam(model.parameters())`.

    Each matrix moves along (G + εI)⁻¹ M (A + εS)⁻¹, where M is minus its gradient with Nesterov momentum, and A and G
    are the second moments of its inputs and costates. Vectors take Adam's rule. A layer that `constrain`
    has confined to a set maximises over that set.

    Args:
        model: The network. Hooks on its layers sample A and G, and go when the optimizer does. Parameters or
            parameter groups will do instead: A and G then come from the gradients alone, which takes more steps.
        lr: How far a step may move each layer's output, in root mean square.
        momentum: The decay of the running sum of gradients at the start. It rises as the error falls.
        weight_decay: Decoupled, as in AdamW. Spares biases and normalisation parameters.
        norm: "rms" bounds the mean movement of a layer's output, "spectral" that of its worst direction.
            "auto" takes the second for small layers, where it is cheap.
        pooling: Whether a move may wait for up to 8 batches and take their mean gradient. It does so only where
            that saves time: when moves cost much beside the passes, and a batch's gradient is mostly noise.
        params: Parameters or parameter groups to train; all of the model's by default.
        distributed: Under `torch.distributed`, the ranks that hold replicas of the model: True for all of them,
            a process group, or False if this rank trains alone. Under FSDP2 the mesh decides instead.

    Attributes:
        skipped_steps: Steps that changed nothing, because the gradient was not finite or the batch was empty.
        failed_factorisations: Refreshes that kept an old factor, because no damping made the new one work.
    """

    _CARRIED = ("_model", "distributed", "pooling")
    pooling = True  # For an optimizer that was stored whole, before it had the setting

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        lr: float | Tensor = DEFAULT_LR,
        *,
        momentum: float = 0.85,
        weight_decay: float = 0.0,
        norm: Literal["auto", "rms", "spectral"] = "auto",
        pooling: bool = True,
        params: Iterable[Any] | None = None,
        distributed: "bool | dist.ProcessGroup" = True,
    ) -> None:
        if isinstance(model, nn.Module):
            self._model, params = model, model.parameters() if params is None else params
        elif params is None:
            self._model, params = nn.Module(), model
        else:
            raise TypeError("params= chooses among a model's parameters, so the first argument must be the model.")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "norm": norm})
        self.distributed, self.pooling = distributed, pooling
        self._attach()

    @property
    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def _ranks(self) -> Ranks:
        """Asked anew for each step, since the process group may be made after the optimizer."""
        return self._shards or (Replicas(group) if (group := process_group(self.distributed)) else Ranks())

    def _attach(self) -> None:
        self._shards = None
        if any_sharded([*self._model.modules(), *self._parameters]):
            from pontryagin.optim.sharded.shards import Shards  # FSDP is slow to import.

            self._shards = Shards(self._model, self._parameters)
        ranks = self._ranks
        with ranks.standing_in(self):
            self._arrangement = Arrangement(self._model, self._parameters)
            self._recorder = ranks.recorder_for(self._model, self._arrangement.watched)
        weakref.finalize(self, self._recorder.remove)
        self._control, self._pool = Control(), Pool()
        self.skipped_steps = self.failed_factorisations = self._skips_in_a_row = 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_group(param_group, self)
        settings = {**self.defaults, **param_group}
        check_not_negative(momentum=settings["momentum"])
        if settings["momentum"] >= 1:
            raise ValueError(f"momentum must be below 1, not {settings['momentum']}.")
        if settings["norm"] not in ("auto", "rms", "spectral"):
            raise ValueError(f"norm must be 'auto', 'rms' or 'spectral', not {settings['norm']!r}.")
        super().add_param_group(param_group)

    @property
    def diagnostics(self) -> dict[str, float]:
        """Figures about the latest step, which `fit` adds to its history."""
        figures = {"damping": self._control.damping, "batches": self._pool.batches, "skipped_steps": self.skipped_steps}
        if confined := self._arrangement.confined:
            entries, device = sum(rule.layer.weight.numel() for rule in confined), confined[0].layer.weight.device
            flips, zeros = torch.stack([rule.state["flips_and_zeros"].to(device) for rule in confined]).sum(0).tolist()
            figures |= {"flip_rate": flips / entries, "sparsity": zeros / entries}
        return figures

    def plan(self) -> Plan:
        """Each parameter's rule, the reason for it, and its bytes of state. Before the first step it is a forecast."""
        with self._ranks.standing_in(self):
            return plan_of(self._arrangement, self.param_groups, self.state, self._pool)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        ranks, arrangement = self._ranks, self._arrangement
        if not self._control.steps:
            ranks.check([*self._model.modules(), *self._parameters])
            if outside := left_out_by_deepxde(closure, self._parameters):
                self.add_param_group({"params": outside})
        with torch.no_grad(), ranks.at_owners(self, arrangement.watched):
            if not arrangement.is_current(self.param_groups, self.state):
                rows_seen = partial(ranks.rows_seen, self._recorder)
                self._recorder.watch(arrangement.update(self.param_groups, self.state, rows_seen, ranks.judge))
                self._pool.follow([parameter for parameter in self._parameters if parameter.grad is not None])
            if device := ranks.step_device(arrangement.rules):
                with full_precision(device):
                    self._take_batch(ranks)
        self._recorder.begin_step(self._sampling, self._control.steps)
        return loss

    @property
    def _sampling(self) -> bool:
        return self._control.sampling and not self._pool.waiting

    def _take_batch(self, ranks: Ranks) -> None:
        pool, steps, sampling = self._pool, self._control.steps, self._recorder.sampling
        # Ranks may see different rows, and must all take the same step.
        rows = self._recorder.most_rows if ranks.alone else None
        share = self._control.share_of_batch(rows)
        if sampling and share == 1:
            pool.compare(self._arrangement.closed_forms)
        if pool.batches == 1 or rows == 0 or not pool.add(share):
            self._move(ranks, dense_gradient, 1, share)
        elif pool.count == pool.batches:
            pool.spare_pruned()
            pool.empty()
            self._move(ranks, pool.gradient_of, pool.batches, 1)
        else:
            self._skips_in_a_row = 0
        if self._control.steps > steps:
            if sampling:
                wanted = self.pooling and not self._shards
                pool.dearness = dearness_of(self._arrangement, self._recorder, ranks) if wanted else 0.0
            pool.restart(steps, sampling, self._control.sampling)

    def _move(self, ranks: Ranks, gradient_of: Gradients, batches: int, share: float) -> None:
        rules = self._arrangement.rules
        sizes = ranks.terms_of_sum([rule.gather(gradient_of) for rule in rules])
        total = float(together(sizes).sum())
        empty = not total and ranks.sum_each([self._recorder.saw_empty_batch])[0]
        if not total < torch.finfo(sizes[0].dtype).max / _HEADROOM or empty:
            self.skipped_steps += 1
            self._skips_in_a_row += 1
            check_skips(self._skips_in_a_row, self._parameters)
            return
        self._skips_in_a_row = 0
        if self._recorder.sampling:
            stride = self._refresh(total, batches, ranks)
        else:
            unmeasured = bool(ranks.sum_each([any(rule.unmeasured for rule in rules)])[0])
            self._control, stride = steer(self._control, None, total, batches, sample_next=unmeasured)
        # A loss with derivatives needs the steep slopes that large weights give.
        head = None if self._recorder.follows_derivatives else self._recorder.head
        for rule in rules:
            rule.move(stride, share, head)

    def _refresh(self, size: float, batches: int, ranks: Ranks) -> Stride:
        """Steer by this step's readings, and renew what the steps until the next sampling will use."""
        stacks, sampling = self._arrangement.closed_forms, self._sample(ranks)
        if sampling:
            self._recorder.head = sampling.last
        norms = {stack: stack.norms() for stack in stacks}
        agreement = agreement_of(norms, self._first_momentum(ranks), self._control, size, ranks)
        readings = take_readings(sampling, self._recorder, agreement, size * batches**0.5, ranks)
        lr = max(float(group["lr"]) for group in self.param_groups)
        self._control, stride = steer(self._control, readings._replace(lr=lr), size, batches)
        for rule in self._arrangement.rules:
            rule.absorb(sampling.moments if sampling else {}, stride)
        if sampling:
            set_reaches(norms, sampling.moments, sampling.last, stride, ranks)
        else:
            set_reaches(norms, {}, ranks.last_listed(self._arrangement), stride, ranks)
        failures = factorise_all([stack.factors for stack in stacks], stride)
        self.failed_factorisations += int(ranks.sum_each([failures])[0])
        return stride

    def _first_momentum(self, ranks: Ranks) -> float:
        """That of the first matrix, whichever rank owns it."""
        firsts = ranks.first_matrices(self._arrangement)
        groups = (group for first in firsts for group in self.param_groups if any(p is first for p in group["params"]))
        return next(groups, {"momentum": 0.0})["momentum"]

    def _sample(self, ranks: Ranks) -> Sampling | None:
        every = {layer: own for rule in self._arrangement.rules for layer, own in rule.sides().items()}
        sides = {layer: every[layer] for layer in self._arrangement.watched if layer in every}
        if any(layer.modules for layer in sides):
            self._recorder.wake_compiled_code()
        return ranks.sampling(self._recorder, sides)

    def state_dict(self) -> dict[str, Any]:
        last = self._recorder.head
        progress = {
            "control": self._control._asdict(),
            "pool": self._pool.saved(self._parameters),
            "last_layer": self._arrangement.watched.index(last) if last else None,
            "follows_derivatives": self._recorder.follows_derivatives,
            "counters": [self.skipped_steps, self.failed_factorisations, self._skips_in_a_row],
            **self._ranks.saved(self._parameters),
        }
        # As the first hook, so that the user's hooks see all of the state.
        with self.register_state_dict_post_hook(lambda _, saved: as_saved(saved, progress), True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        progress: dict[str, Any] = {}
        states: dict[Tensor, dict[str, Any]] = {}

        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            """The base class would cast state to each parameter's dtype, and bfloat16 cannot hold it."""
            found, saved = saved_progress(saved)
            check_same_place(found, self._ranks.saved(self._parameters))
            progress.update(found)
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            for number, parameter in zip(numbers, self._parameters, strict=False):
                if state := saved["state"].get(number):
                    states[parameter] = fitted_state(state, parameter)
            return saved | {"state": {}}

        def restore(_: Any) -> None:
            self.state.update(states)
            self._ranks.restore(progress, self._parameters)
            self._control = progress["control"]
            self._pool.restore(progress["pool"] if self.pooling else None, self._parameters)
            self.skipped_steps, self.failed_factorisations, self._skips_in_a_row = progress["counters"]
            self._recorder.head = dict(enumerate(self._arrangement.watched)).get(progress["last_layer"])
            self._recorder.follows_derivatives = progress["follows_derivatives"]
            self._recorder.begin_step(self._sampling, self._control.steps)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)
