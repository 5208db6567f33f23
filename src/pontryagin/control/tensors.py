"""Users' arrays as tensors on a model's device, in its precision."""

import copy
import functools
from collections import UserDict
from collections.abc import Callable, MutableMapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from pontryagin.control.replay import device_of

Batch = tuple[Any, Any]
Options = ParamSpec("Options")
Result = TypeVar("Result")


def as_tensor(values: Any) -> Tensor:
    """From a tensor, a NumPy array, a data frame or nested lists."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        if hasattr(values, "to_numpy"):
            values = array if (array := values.to_numpy()).dtype.kind != "O" else values.to_numpy("float64")
        if hasattr(values, "flags") and not (values.flags.writeable and values.flags.c_contiguous):
            values = values.copy()
        return torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError("x and y must hold numbers. Give text labels as class numbers from 0.") from None


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on a device that has none, such as MPS."""
    try:
        torch.ones(1, dtype=torch.float64, device=device).square()
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def in_float64(tensor: Tensor) -> Tensor:
    """Detached, and on the CPU if its device has no float64."""
    tensor = tensor.detach()
    return (tensor if widest_float(tensor.device) == torch.float64 else tensor.cpu()).double()


def storable(tensor: Tensor) -> Tensor:
    """As safetensors needs it: contiguous, on the CPU, and sharing memory with no other."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` rebuilt, with `function` applied to all that its tuples, lists and dicts hold, at any depth.

    A sequence of strings is one leaf, since it is a column of a batch.
    """
    if isinstance(value, tuple | list) and value and all(isinstance(item, str) for item in value):
        return function(value)
    if isinstance(value, MutableMapping):
        rebuilt = copy.copy(value) if isinstance(value, dict | UserDict) else {}
        for key, item in value.items():
            rebuilt[key] = map_leaves(function, item)
        return rebuilt
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", type(value))([map_leaves(function, item) for item in value])
    return function(value)


def placer(model: nn.Module) -> Callable[[Batch], Batch]:
    """A function that puts a batch on the model's device, in its precision. Tokens and labels stay whole numbers."""
    device = device_of(model)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.get_default_dtype())
    takes_tokens = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())

    def move(part: Any, floats: torch.dtype, cast_whole_numbers: bool) -> Any:
        if not isinstance(part, Tensor):
            return map_leaves(lambda leaf: move(leaf, floats, False) if isinstance(leaf, Tensor) else leaf, part)
        cast = part.is_floating_point() or (cast_whole_numbers and not part.is_complex())
        return part.to(device, floats if cast else part.dtype)

    def place(batch: Batch) -> Batch:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError("Each batch must be a pair (x, y).")
        return move(batch[0], dtype, not takes_tokens), move(batch[1], torch.promote_types(dtype, torch.float32), False)

    return place


def takes_arrays(
    function: Callable[Concatenate[nn.Module, Tensor, Tensor, Options], Result],
) -> Callable[Concatenate[nn.Module, Any, Any, Options], Result]:
    """Lets a function of (model, x, y) take the data that `fit` takes."""

    @functools.wraps(function)
    def placed(model: nn.Module, x: Any, y: Any, *arguments: Options.args, **keywords: Options.kwargs) -> Result:
        return function(model, *placer(model)((as_tensor(x), as_tensor(y))), *arguments, **keywords)

    return placed
