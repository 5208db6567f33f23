"""A forward pass that can stop at a layer and carry on later.

Each has a thread only to keep its place in the user's `forward`: one runs at a time, while the caller waits.
"""

import contextvars
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch
from torch import nn


class _Abandoned(BaseException):
    """Unwinds a pass whose rest is not needed. No `except Exception` in a model catches it."""


class PausedPass(threading.Thread):
    """`waiting_with` is what the pass gave to `pause`, or None once it has ended."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.waiting_with: Any = None
        self._forward, self._variables = forward, contextvars.copy_context()
        self._device = torch.get_default_device()  # Each thread has its own.
        self._orders: SimpleQueue[bool] = SimpleQueue()
        self._reports: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        try:
            with torch.no_grad(), self._device:
                self._variables.run(self._forward)
            self._reports.put(None)
        except BaseException as error:
            self._reports.put(error)

    def pause(self, report: Any, holders: list[nn.Module]) -> None:
        """Called from inside the pass. What it has stored on the modules `holders` outlasts the other passes."""
        attributes = [dict(vars(module)) for module in holders]
        self._reports.put(report)
        if not self._orders.get():
            raise _Abandoned
        for module, own in zip(holders, attributes, strict=True):
            vars(module).update(own)

    def advance(self) -> None:
        """Run to the next pause, or to the end. The model's errors are raised here."""
        self.waiting_with = None
        if self.ident is None:
            self.start()
        else:
            self._orders.put(True)
        if isinstance(report := self._reports.get(), BaseException):
            raise report
        self.waiting_with = report

    def abandon(self) -> None:
        if self.is_alive():
            self._orders.put(False)
            self.join()
