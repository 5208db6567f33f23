"""Running code that was written for float32 in float64."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# These ask about the very tensor that they are given, or change it.
_BY_IDENTITY = {"grad", "backward", "__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__"}


def is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and (dtype := value.dtype) != torch.float64 and dtype.is_floating_point


def _any_narrow(values: Iterable[Any]) -> bool:
    return any(_any_narrow(value) if type(value) in (list, tuple) else is_narrow(value) for value in values)


def _views_any(result: Any, tensors: list[Tensor]) -> bool:
    if isinstance(result, tuple):
        return any(_views_any(part, tensors) for part in result)
    return isinstance(result, Tensor) and any(result is tensor or result._base is tensor for tensor in tensors)


class Widening(TorchFunctionMode):
    """Inside, operations take their narrower arguments as float64, such as points that were made beforehand."""

    def __init__(self) -> None:
        super().__init__()
        self.needed = False  # Whether any operation has had such an argument
        # A derivative in a narrow tensor is rounded, so points that require one get a wide twin for all their uses.
        self._twins: dict[Tensor, Tensor] = {}
        self._bypassed = False  # Whether a graph that was built beforehand may reach them past their twins

    def _widened(self, value: Any, copies: list[Tensor]) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._widened(item, copies) for item in value])
        if not is_narrow(value):
            return value
        if value.is_leaf and value.requires_grad and torch.is_grad_enabled():
            if value not in self._twins:
                self._twins[value] = value.double()
            return self._twins[value]
        self._bypassed |= value.grad_fn is not None
        copies.append(value := value.double())
        return value

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if not _any_narrow((*arguments, *keywords.values())):
            return function(*arguments, **keywords)
        name, copies = getattr(function, "__name__", ""), []  # type: ignore[var-annotated]
        in_place = (name.endswith("_") and not name.endswith("__")) or "out" in keywords or keywords.get("inplace")
        if not in_place and name not in _BY_IDENTITY:
            self.needed = True
            wide_keywords = {key: self._widened(value, copies) for key, value in keywords.items()}
            result = function(*self._widened(arguments, copies), **wide_keywords)
            # A view must stay a view of the original, or writing to it would change only the copy.
            if not _views_any(result, copies):
                return result
        elif function is torch.autograd.grad and not self._bypassed:
            arguments = (arguments[0], tuple(self._twins.get(tensor, tensor) for tensor in arguments[1]))
        return function(*arguments, **keywords)


@contextmanager
def float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def cast_in_place(tensor: Tensor, dtype: torch.dtype) -> None:
    """Keeps the tensor's identity, so that whatever holds it sees the change."""
    tensor.data = tensor.data.to(dtype)
    if tensor.grad is not None:
        tensor.grad.data = tensor.grad.data.to(dtype)
