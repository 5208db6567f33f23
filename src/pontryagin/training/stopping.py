"""When a fit should end before its budget does."""

import math
from dataclasses import dataclass
from statistics import fmean

from torch import nn

_DIVERGENCE_WINDOW = 10


def largest_weight(model: nn.Module) -> float:
    return max((float(p.detach().abs().max()) for p in model.parameters() if p.numel()), default=0.0)


@dataclass(frozen=True)
class Stopping:
    target: float | None
    patience: int | None
    tolerance: float | None
    unbounded_from: float | None  # The largest weight at the start, for a method whose steps have no bound

    def diverged(self, losses: list[float], model: nn.Module) -> bool:
        """One bad batch is not divergence; ten in a row are."""
        if len(recent := losses[-_DIVERGENCE_WINDOW:]) < _DIVERGENCE_WINDOW:
            return False
        limit = abs(losses[0]) * (1e12 if self.unbounded_from is None else 10)
        # Saturated activations keep the loss finite while the weights run away.
        if self.unbounded_from is not None and largest_weight(model) > 1e3 * max(1, self.unbounded_from):
            limit = 2 * abs(min(losses))
        return all(not math.isfinite(loss) or loss > limit > 0 for loss in recent)

    def converged(self, losses: list[float], window: int) -> bool:
        """Whether the mean loss over the last window is within the tolerance of that over the one before."""
        if self.tolerance is None or len(losses) < 2 * window or len(losses) % window:
            return False
        before, now = fmean(losses[-2 * window : -window]), fmean(losses[-window:])
        return abs(now - before) <= self.tolerance * abs(before)

    def after_validation(self, score: float, checks_since_best: int) -> str:
        if self.target is not None and score <= self.target:
            return "target"
        return "patience" if self.patience is not None and checks_since_best >= self.patience else ""
