"""A run's budget, and the share of the learning rate used at each point of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Schedule = str | Callable[[float], float] | LRScheduler


def warmup_decay(progress: float) -> float:
    """Rise over the first 5% of the budget, and fall in a straight line to zero over the last 70%."""
    return max(0.0, min(progress / 0.05, 1.0, (1 - progress) / 0.7))


_NAMED: dict[str, Callable[[float], float]] = {"warmup-decay": warmup_decay, "constant": lambda _: 1.0}


@dataclass(frozen=True)
class Budget:
    steps: int | None
    seconds: float | None

    def spent(self, steps: float, seconds: float) -> float:
        """The share used of whichever part runs out first."""
        return max(steps / self.steps if self.steps else 0, seconds / self.seconds if self.seconds else 0)


class Rates:
    """Drives an optimizer's rates from a schedule of any kind that `fit` takes."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        if isinstance(schedule, str) and schedule not in _NAMED:
            raise ValueError(f"Unknown schedule {schedule!r}. Use {' or '.join(_NAMED)}, a function or a scheduler.")
        self._optimizer = optimizer
        self._schedule = _NAMED[schedule] if isinstance(schedule, str) else schedule
        self._full = [float(group["lr"]) for group in optimizer.param_groups]

    def _scale(self, share: float) -> None:
        for group, full in zip(self._optimizer.param_groups, self._full, strict=False):
            if isinstance(group["lr"], Tensor):  # A compiled or captured step reads that very tensor.
                group["lr"].fill_(full * share)
            else:
                group["lr"] = full * share

    def before_step(self, progress: float) -> None:
        if not isinstance(self._schedule, LRScheduler):
            self._scale(self._schedule(progress))

    def after_step(self) -> None:
        if isinstance(self._schedule, LRScheduler) and not isinstance(self._schedule, ReduceLROnPlateau):
            self._schedule.step()

    def after_validation(self, score: float) -> None:
        if isinstance(self._schedule, ReduceLROnPlateau):
            self._schedule.step(score)

    def finish(self) -> None:
        """Hand the optimizer back with the rates it came with, so that it can be used again."""
        if not isinstance(self._schedule, LRScheduler):
            self._scale(1.0)

    def state_dict(self) -> dict[str, Any]:
        return self._schedule.state_dict() if isinstance(self._schedule, LRScheduler) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if isinstance(self._schedule, LRScheduler):
            self._schedule.load_state_dict(state)
