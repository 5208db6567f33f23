"""The search for a learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

_FACTOR = math.sqrt(10)


@dataclass
class Tuning:
    scores: dict[float, float]

    @property
    def best(self) -> float:
        # If every rate fails, the smallest is the one to go on from.
        return min(self.scores, key=lambda rate: (self.scores[rate], rate))

    @property
    def at_edge(self) -> bool:
        return self.best in (min(self.scores), max(self.scores))


def tune_rate(score: Callable[[float], float], start: float, trials: int, most: int | None = None) -> Tuning:
    """Walk by factors of √10 until the best rate has a worse one on each side, then halve the gaps beside it.

    Makes `trials` runs or, while the best is at an edge, up to `most`.
    """
    tuning, rate = Tuning({}), start
    while True:
        tuning.scores[rate] = value if math.isfinite(value := score(rate)) else math.inf
        if len(tuning.scores) >= (max(trials, most or 0) if tuning.at_edge else trials):
            return tuning
        rates, best = sorted(tuning.scores), tuning.best
        if tuning.at_edge:
            rate = best / _FACTOR if best == rates[0] else best * _FACTOR
        else:
            beside = rates[rates.index(best) - 1], rates[rates.index(best) + 1]
            rate = math.sqrt(best * max(beside, key=lambda r: (round(abs(math.log(r / best)), 2), -tuning.scores[r])))
        rate = float(f"{rate:.4g}")
