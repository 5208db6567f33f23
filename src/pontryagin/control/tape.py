"""The whole states that pass through chosen modules, and their costates."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from pontryagin.control.hooks import Hooks
from pontryagin.control.replay import RandomState


@dataclass(eq=False)
class Call:
    """One run of a module, from x[n] to x[n+1]. No later in-place operation changes what it holds."""

    module: nn.Module
    state: Tensor | None = None  # The first argument, if that is a tensor
    output: Tensor | None = None  # The result or a tuple's first member, if that is a tensor; part of the graph
    further_inputs: bool = False
    further_outputs: tuple[Any, ...] | None = None  # Set if the result is a tuple
    random: RandomState | None = None  # Set if the module drew random numbers, as dropout does
    may_overwrite_state: bool = False


class _Running(NamedTuple):
    context: ExitStack
    call: Call | None = None
    origin: Any = None  # The node that the call's input came from


def state_in(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) and result else result


def _tracked(tensor: Tensor) -> Tensor:
    """The tensor in a form that a loss can be differentiated in, even if nothing before it is trained."""
    return tensor.detach().requires_grad_() if tensor.is_floating_point() and not tensor.requires_grad else tensor


class Tape:
    """Records each call of the modules, until `remove` or the end of a `with` block.

    Args:
        modules: Those to watch.
        on_call: Takes each call as it returns, and the tape keeps nothing. Without it they are kept in `calls`, in
            the order in which they return, and each output has a costate.
        input_costates: Whether each call's `state` has a costate too.
        wanted: Says, at the start of each call, whether to record it.
        around: Gives a context for a module to run in, whether or not the call is recorded.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        on_call: Callable[[Call], None] | None = None,
        *,
        input_costates: bool = False,
        wanted: Callable[[], bool] = lambda: True,
        around: Callable[[nn.Module], AbstractContextManager[Any]] | None = None,
    ) -> None:
        self.calls: list[Call] = []
        self.entered_last: nn.Module | None = None
        self._on_call, self._input_costates, self._wanted, self._around = on_call, input_costates, wanted, around
        self._running: list[_Running] = []
        self._hooks = Hooks()
        open_, enter, leave, close = map(torch.compiler.disable, (self._open, self._enter, self._leave, self._close))
        for module in dict.fromkeys(modules):
            # First to open and last to close, so that the contexts of two tapes nest.
            self._hooks.before(module, open_, prepend=True)
            self._hooks.before(module, enter, with_kwargs=True)
            self._hooks.after(module, leave)
            self._hooks.after(module, close, always_call=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.remove()

    def remove(self) -> None:
        self.abandon_running()
        self._hooks.remove_all()

    def abandon_running(self) -> None:
        """Leave the contexts of calls that Ctrl-C cut short, which no hook hears of."""
        while self._running:
            self._close()

    def costates(self, loss: Tensor, samples: int, also: Iterable[Tensor] = ()) -> dict[Tensor, Tensor]:
        """−samples · ∂loss/∂x for each kept state x and each tensor in `also`: zero for whole numbers."""
        kept = [x for call in self.calls for x in (call.state if self._input_costates else None, call.output)]
        tensors = dict.fromkeys(x for x in (*kept, *also) if x is not None)
        tracked = [x for x in tensors if x.requires_grad]
        gradients = dict(zip(tracked, torch.autograd.grad(loss, tracked, materialize_grads=True), strict=True))
        return {x: -samples * gradients[x].to_dense() if x in gradients else torch.zeros_like(x) for x in tensors}

    def _open(self, module: nn.Module, _: Any) -> None:
        self._running.append(running := _Running(ExitStack()))
        if self._around:
            running.context.enter_context(self._around(module))

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        call, origin, handed_on = None, None, None
        if self._wanted():
            self.entered_last, call = module, Call(module, further_inputs=bool(keywords) or len(arguments) > 1)
            if arguments and isinstance(state := arguments[0], Tensor):
                call.random, origin = RandomState(state.device), state.grad_fn
                if self._input_costates:
                    call.state = _tracked(state) if state.requires_grad else _tracked(state.clone())
                    handed_on = (call.state.clone(), *arguments[1:]), keywords
                else:
                    call.state = state.detach().clone()
        self._running[-1] = self._running[-1]._replace(call=call, origin=origin)
        return handed_on

    def _leave(self, module: nn.Module, arguments: tuple[Any, ...], result: Any) -> Any:
        _, call, origin = self._running[-1]
        if call is None:
            return None
        if call.random and call.random.is_current():
            call.random = None
        call.may_overwrite_state = origin is None or arguments[0].grad_fn is not origin
        call.further_outputs = result[1:] if isinstance(result, tuple) else None
        if isinstance(output := state_in(result), Tensor):
            call.output = output if self._on_call else _tracked(output)
        (self._on_call or self.calls.append)(call)
        if call.output is None:
            return None
        handed_on = call.output.clone()
        if call.further_outputs is None:
            return handed_on
        return getattr(result, "_make", tuple)((handed_on, *call.further_outputs))  # A named tuple keeps its names.

    def _close(self, *_: Any) -> None:
        if self._running:
            self._running.pop().context.close()
