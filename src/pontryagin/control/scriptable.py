"""Hooks for dense, convolutional and normalisation layers that leave a model fit for `torch.jit`."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor

_numbers = itertools.count()


def before_layer(module, inputs: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    """Stands for a forward pre-hook. TorchScript supplies the module's type."""


def after_layer(module, inputs: tuple[Tensor], output: Tensor) -> None:  # type: ignore[no-untyped-def]
    """Stands for a forward hook."""


class _Holder:
    """Its copy does nothing, and its pickle is a no-op from the standard library."""

    def __init__(self, function: Callable[..., Any] | None, name: str) -> None:
        self.function, self.name = function, name

    def __deepcopy__(self, _: Any) -> "_Holder":
        return _Holder(None, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {self.name: nullcontext().__exit__}


def scriptable_hook(function: Callable[..., Any], stand_in: Any) -> MethodType:
    """`torch.jit` compiles the source of a module's hooks, even to trace it. It is shown that of `stand_in`."""

    def hook(holder: _Holder, *arguments: Any) -> Any:
        return None if holder.function is None else holder.function(*arguments)

    hook.__name__, hook.__wrapped__ = f"hook_{next(_numbers)}", stand_in  # type: ignore[attr-defined]
    return MethodType(hook, _Holder(function, hook.__name__))
