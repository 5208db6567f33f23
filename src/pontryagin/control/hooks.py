"""Module hooks that neither travel with a copy of the model nor make it unfit for `torch.jit`."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_numbers = itertools.count()


def _scripted_before(module, inputs: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    """Stands for a forward pre-hook. TorchScript supplies the module's type."""


def _scripted_after(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    """Stands for a forward hook. TorchScript hands its result to the next one."""
    return output


class _Holder:
    """Its copy does nothing, and its pickle is a no-op from the standard library."""

    def __init__(self, function: Callable[..., Any] | None, name: str) -> None:
        self.function, self.name = function, name

    def __deepcopy__(self, _: Any) -> "_Holder":
        return _Holder(None, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {self.name: nullcontext().__exit__}


def _local(function: Callable[..., Any], stand_in: Any) -> MethodType:
    """`torch.jit` compiles the source of a module's hooks, even to trace it. It is shown that of `stand_in`."""

    def hook(holder: _Holder, *arguments: Any) -> Any:
        return None if holder.function is None else holder.function(*arguments)

    hook.__name__, hook.__wrapped__ = f"hook_{next(_numbers)}", stand_in  # type: ignore[attr-defined]
    return MethodType(hook, _Holder(function, hook.__name__))


class Hooks(list[RemovableHandle]):
    """Hooks that are removed together."""

    def before(self, module: nn.Module, function: Callable[..., Any], **options: bool) -> None:
        self.append(module.register_forward_pre_hook(_local(function, _scripted_before), **options))

    def after(self, module: nn.Module, function: Callable[..., Any], **options: bool) -> None:
        self.append(module.register_forward_hook(_local(function, _scripted_after), **options))

    def remove_all(self) -> None:
        while self:
            self.pop().remove()
