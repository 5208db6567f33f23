"""When a fit should end before its budget does."""

import math
from dataclasses import dataclass
from statistics import fmean

_DIVERGENCE_WINDOW = 10


@dataclass(frozen=True)
class Stopping:
    target: float | None
    patience: int | None
    tolerance: float | None
    blow_up: float  # The multiple of the first loss that counts as divergence

    def diverged(self, losses: list[float]) -> bool:
        """One bad batch is not divergence; ten in a row are."""
        if len(losses) < _DIVERGENCE_WINDOW:
            return False
        limit = self.blow_up * abs(losses[0]) or math.inf
        return all(not math.isfinite(loss) or loss > limit for loss in losses[-_DIVERGENCE_WINDOW:])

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
