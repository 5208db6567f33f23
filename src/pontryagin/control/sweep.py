"""Hooks that keep each stage's states and costates from an ordinary forward and backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pontryagin.control.hooks import LocalHook
from pontryagin.control.replay import RandomState


@dataclass(eq=False)
class Call:
    """One run of a stage: x[n], x[n+1] and the loss's gradient in x[n+1]."""

    state: Tensor
    output: Tensor
    random: RandomState | None  # Set if the stage drew random numbers, as dropout does
    may_overwrite_state: bool
    gradient: Tensor


class Sweep:
    """Collects `calls` for each stage, last stage first. A call counts once its gradient has reached `.grad`."""

    def __init__(self, stages: dict[nn.Module, str]) -> None:
        self.calls: dict[nn.Module, list[Call]] = {}
        self._names = stages
        self._recording = True
        self._entered: dict[nn.Module, tuple[Tensor, Any, RandomState]] = {}
        # Held weakly, so that what a pass without weight gradients staged goes with its graph.
        self._staged: dict[nn.Module, WeakKeyDictionary[object, Call]] = {}
        self._committing: set[Tensor] = set()
        self._witness: tuple[Tensor, Tensor] | None = None
        enter, leave = (LocalHook(torch.compiler.disable(hook)) for hook in (self._enter, self._leave))
        self._handles: list[RemovableHandle] = []
        for stage in stages:
            self._handles.append(stage.register_forward_pre_hook(enter, with_kwargs=True))
            self._handles.append(stage.register_forward_hook(leave))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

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
        if self._witness is None or self._witness[0].grad is None:
            return 1.0
        return float((self._witness[0].grad.abs().sum() / self._witness[1]).nan_to_num(1, 1, 1))

    def _enter(self, stage: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not (self._recording and torch.is_grad_enabled()):
            return
        if keywords or len(arguments) != 1 or not isinstance(arguments[0], Tensor):
            raise ValueError(f"Stage {self._names[stage]!r} must take exactly one tensor. Wrap it, or use FastEMSA.")
        self._entered[stage] = arguments[0].detach().clone(), arguments[0].grad_fn, RandomState(arguments[0].device)

    def _leave(self, stage: nn.Module, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        if stage not in self._entered:
            return None
        state, origin, random = self._entered.pop(stage)
        if not isinstance(output, Tensor):
            raise ValueError(f"Stage {self._names[stage]!r} must return one tensor. Wrap it, or use FastEMSA.")
        if not output.requires_grad:
            return None
        for parameter in stage.parameters():
            if isinstance(parameter, nn.Parameter) and parameter.requires_grad and parameter not in self._committing:
                self._committing.add(parameter)
                self._handles.append(parameter.register_post_accumulate_grad_hook(partial(self._commit, stage)))
        call = partial(
            Call,
            state,
            output.detach(),
            None if random.is_current() else random,
            origin is None or arguments[0].grad_fn is not origin,
        )
        output.register_hook(partial(self._stage, stage, call))
        return output.clone()  # A later in-place operation must not change what is kept.

    def _stage(self, stage: nn.Module, call: "partial[Call]", gradient: Tensor | None) -> None:
        if gradient is None or torch.is_grad_enabled():
            return
        if self._witness is not None and self._witness[0].grad is None:
            self.clear()  # The user has thrown that gradient away.
        self._staged.setdefault(stage, WeakKeyDictionary())[call] = call(gradient.detach().clone())

    def _commit(self, stage: nn.Module, parameter: Tensor) -> None:
        if not self._recording:
            return
        if self._staged.get(stage):
            self.calls.setdefault(stage, []).extend(self._staged.pop(stage).values())
        if parameter.grad is not None and (self._witness is None or self._witness[0] is parameter):
            self._witness = parameter, parameter.grad.detach().abs().sum()
