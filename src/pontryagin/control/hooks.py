"""Module hooks that neither outlive their owner nor travel with a copy of the model."""

import contextlib
from collections.abc import Callable
from typing import Any


class LocalHook:
    """Wraps a hook so that a pickled or deep-copied model gets a standard-library no-op in its place."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (contextlib.nullcontext(), "__exit__")
