"""Module hooks that TorchScript can compile, as hooks that do nothing."""

import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from pontryagin.control.hooks import LocalHook

_numbers = itertools.count()


def before_layer(module, inputs: tuple[Tensor]) -> None:  # type: ignore[no-untyped-def]
    """Stands for a forward pre-hook. TorchScript supplies the module's type."""


def after_layer(module, inputs: tuple[Tensor], output: Tensor) -> None:  # type: ignore[no-untyped-def]
    """Stands for a forward hook."""


def _ignore(*_: Any) -> None:
    pass


class ScriptableHook(LocalHook):
    """`torch.jit` compiles the source of a module's hooks, even to trace it. It is shown that of `stand_in`."""

    __class__ = FunctionType  # type: ignore[assignment]

    def __init__(self, function: Callable[..., Any], stand_in: Any) -> None:
        super().__init__(function)
        self.__wrapped__, self.__name__ = stand_in, f"{stand_in.__name__}_{next(_numbers)}"
        self.__globals__, self.__code__, self.__closure__ = stand_in.__globals__, stand_in.__code__, None

    def __deepcopy__(self, _: Any) -> "ScriptableHook":
        return ScriptableHook(_ignore, self.__wrapped__)
