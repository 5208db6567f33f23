"""Running code that was written for all of its rows on a few of them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_BY_IDENTITY = {"grad", "backward", "__set__"}
# What these return is often stored in place of what they were given, as in `self.y = self.y.to(u)`. It must stay whole.
_CONVERSIONS = {"to", "type_as", "double", "float", "cpu", "cuda", "detach", "clone", "requires_grad_"}
_RESHAPES = {"contiguous", "view", "reshape", "squeeze"}
_NOT_CUT = _BY_IDENTITY | _CONVERSIONS | _RESHAPES


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


class Slicing(TorchFunctionMode):
    """Inside, a tensor of n rows is cut to `rows[n]` when it meets the weights, or a tensor that has been cut.

    Constants among themselves stay whole, so that `y.std()` is that of all rows. The result is right only for code that
    treats each row alone, so compare it with the whole one, and ask whether it `lost_a_write`.
    """

    def __init__(self, rows: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._rows, self._kept = rows, {len(kept) for kept in rows.values()}
        self._copies: list[Tensor] = []

    @property
    def lost_a_write(self) -> bool:
        """Whether the code changed a cut copy in place, where it meant to change the original."""
        return any(copy._version for copy in self._copies)

    def _cut(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cut, value))
        if (
            isinstance(value, Tensor)
            and not isinstance(value, nn.Parameter)
            and value.ndim
            and len(value) in self._rows
        ):
            self._copies.append(value := value[self._rows[len(value)].to(value.device)])
        return value

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if getattr(function, "__name__", "") not in _NOT_CUT:
            tensors = list(_tensors((*arguments, *keywords.values())))
            lengths = {length for tensor in tensors for length in tensor.shape[:1]}
            if not lengths.isdisjoint(self._rows) and (lengths & self._kept or any(t.requires_grad for t in tensors)):
                arguments, keywords = self._cut(arguments), {key: self._cut(value) for key, value in keywords.items()}
        return function(*arguments, **keywords)
