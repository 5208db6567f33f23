"""What a backward pass shows counts once its gradient has reached `.grad`, and only while it stays there."""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from pontryagin.control.hooks import Hooks

Owner = TypeVar("Owner")


class Pending(Generic[Owner]):
    """Calls `commit` with an owner and a watched parameter, each time that the parameter's `.grad` is added to."""

    def __init__(self, commit: Callable[[Owner, Tensor], None]) -> None:
        self._commit, self._watched, self.hooks = commit, set[Tensor](), Hooks()
        # Held weakly, so that what a pass without weight gradients staged goes with its graph.
        self.staged: dict[Owner, WeakKeyDictionary[Any, Any]] = {}

    def watch(self, owner: Owner, parameter: Tensor) -> bool:
        """Whether the parameter is new."""
        if new := parameter not in self._watched:
            self._watched.add(parameter)
            self.hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._commit, owner)))
        return new

    def stage(self, owner: Owner, key: Any, value: Any) -> None:
        self.staged.setdefault(owner, WeakKeyDictionary())[key] = value

    def take(self, owner: Owner) -> dict[Any, Any]:
        return dict(self.staged.pop(owner, {}))

    def reset(self) -> None:
        self.hooks.remove_all()
        self._watched, self.staged = set(), {}


def was_zeroed(parameter: Tensor, by_values: bool) -> bool:
    """Since its last backward pass. Reading the values waits on the device, so ask for that once in a pass."""
    return parameter.grad is None or (by_values and not parameter.grad.any())
