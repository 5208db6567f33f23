"""Each stage's states and costates from the user's own forward and backward passes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pontryagin.control.kernels import differentiable_kernels
from pontryagin.control.pending import Pending, was_zeroed
from pontryagin.control.replay import RandomState
from pontryagin.control.tape import Call, Tape


@dataclass(eq=False)
class SweptCall:
    """A stage's `Call`, cut from its graph, with the loss's gradient in x[n+1]."""

    state: Tensor
    output: Tensor
    random: RandomState | None
    may_overwrite_state: bool
    gradient: Tensor


class _Witness(NamedTuple):
    """The first parameter to get a gradient, and that gradient's size after the backward pass."""

    stage: nn.Module
    parameter: Tensor
    size: Tensor


def _kernels_of_the_replay(stage: nn.Module) -> AbstractContextManager[None]:
    """Other kernels round otherwise and draw other dropout masks, so the replay could not repeat their sweep."""
    return differentiable_kernels(stage) if torch.is_grad_enabled() else nullcontext()


class Sweep:
    """Collects `calls` for each stage, last stage first. A call counts once its gradient has reached `.grad`."""

    def __init__(self, stages: dict[nn.Module, str]) -> None:
        self.calls: dict[nn.Module, list[SweptCall]] = {}
        self._names = stages
        self._recording = True
        self._pending = Pending(self._commit)
        self._witness: _Witness | None = None
        self.tape = Tape(stages, self._follow, wanted=self._wanted, around=_kernels_of_the_replay)

    def remove(self) -> None:
        self.tape.remove()
        self._pending.reset()

    def clear(self) -> None:
        self.calls, self._witness = {}, None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._recording = False
        try:
            yield
        finally:
            self._recording = True

    def rescaling(self) -> float:
        """What a loss scaler or clipping has multiplied `.grad` by since the backward pass."""
        if self._witness is None or (gradient := self._witness.parameter.grad) is None:
            return 1.0
        return float((gradient.abs().sum() / self._witness.size).nan_to_num(1, 1, 1))

    def _wanted(self) -> bool:
        return self._recording and torch.is_grad_enabled()

    def _follow(self, call: Call) -> None:
        stage = call.module
        if call.state is None or call.further_inputs:
            raise ValueError(f"Stage {self._names[stage]!r} must take exactly one tensor. Wrap it, or use FastEMSA.")
        if call.output is None or call.further_outputs is not None:
            raise ValueError(f"Stage {self._names[stage]!r} must return one tensor. Wrap it, or use FastEMSA.")
        if not call.output.requires_grad:
            return
        for parameter in stage.parameters():
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad:
                self._pending.watch(stage, parameter)
        swept = partial(SweptCall, call.state, call.output.detach(), call.random, call.may_overwrite_state)
        call.output.register_hook(partial(self._stage, stage, swept))

    def _stage(self, stage: nn.Module, call: "partial[SweptCall]", gradient: Tensor | None) -> None:
        if gradient is None or torch.is_grad_enabled():
            return
        if (seen := self._witness) and was_zeroed(seen.parameter, by_values=seen.stage is stage and bool(seen.size)):
            self.clear()
        self._pending.stage(stage, call, call(gradient.detach().clone()))

    def _commit(self, stage: nn.Module, parameter: Tensor) -> None:
        if not self._recording:
            return
        if staged := self._pending.take(stage):
            self.calls.setdefault(stage, []).extend(staged.values())
        witnessing = not self._witness or self._witness.parameter is parameter
        if witnessing and parameter.grad is not None and parameter.numel():
            self._witness = _Witness(stage, parameter, parameter.grad.detach().abs().sum())
