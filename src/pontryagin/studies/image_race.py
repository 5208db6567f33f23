"""The runs of an image study. Those whose seconds are not reported can be made beforehand, side by side."""

import math
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import nn

from pontryagin.comparison.contest import Contest, Result
from pontryagin.comparison.watch import Curves
from pontryagin.models.residual import resnet_conv
from pontryagin.report.text import median_and_range
from pontryagin.studies.image_problem import image_splits
from pontryagin.studies.outcome import Settings
from pontryagin.studies.race import BASELINES, rate

ENTRANTS = (*BASELINES, "emsa", "fast-emsa")
SPLITS = ("training", "test")
_MOST_CHECKS = 20


def _or_infinity(loss: float | None) -> float:
    return math.inf if loss is None or math.isnan(loss) else loss


@dataclass
class Entrant:
    """One method's curves, a seed each. Only the first `timed` had the machine to themselves."""

    name: str
    lr: float
    steps: int
    seeds: list[Curves]
    seconds: list[float]  # Of each timed seed

    def last(self, split: str) -> list[float]:
        """Each seed's loss at the end, which is infinite if it diverged."""
        ends = (curves[split][-1] if self.steps in curves["step"] else None for curves in self.seeds)
        return [*map(_or_infinity, ends)]

    def curve(self, axis: str, split: str) -> tuple[list[Any], list[float]]:
        """The median loss over all seeds, against "step" or the timed seeds' median "seconds"."""

        def medians(seeds: list[Curves], key: str) -> list[Any]:
            columns = zip(*(curves[key] for curves in seeds), strict=False)
            return [median(map(_or_infinity, column)) for column in columns]

        losses = medians(self.seeds, split)
        return medians(self.seeds[: len(self.seconds) if axis == "seconds" else 1], axis)[: len(losses)], losses

    def figures(self) -> dict[str, Any]:
        timed = len(self.seconds)
        curves = [curves if seed < timed else curves | {"seconds": None} for seed, curves in enumerate(self.seeds)]
        return {"lr": self.lr, **{s: self.last(s) for s in SPLITS}, "seconds": self.seconds, "curves": curves}

    def summary(self, split: str) -> str:
        return f"{self.name} {median_and_range(self.last(split), '.2g')}"


class ImageRace:
    """The paper's network over the first epoch. The training loss is taken on as many rows as the test loss."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._settings, self._data = settings, image_splits(name, settings)
        self._batch = 10 if settings.quick else 100
        self.steps = settings.length(len(self._data.train[0]) // self._batch, 3)
        # All of the test rows, unless the run is so short that scoring them would outlast it.
        self.scored = min(len(self._data.test[0]), max(2 * len(self._data.val[0]), self.steps * self._batch // 5))
        self.timed = settings.seed_range[: settings.timed]

    def _network(self) -> nn.Module:
        channels, height, across = self._data.train[0].shape[1:]
        network = resnet_conv(channels, self._data.classes, size=(height, across))
        return network.to(self._data.train[0].device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _contest(self, folder: str | None, watched: bool) -> Contest:
        data, root = self._data, self._settings.checkpoints
        rows = {
            split: (x[: self.scored], y[: self.scored])
            for split, (x, y) in zip(SPLITS, (data.train, data.test), strict=True)
        }
        return Contest(
            self._network,
            data.train,
            "cross_entropy",
            data.val,
            batch_size=self._batch,
            checks=min(_MOST_CHECKS, -(-self.steps // 5)),
            checkpoints=root / data.train[0].device.type / folder if root and folder else None,
            watched=rows if watched else {},
        )

    # With TF32, which cuDNN uses by default, a line search could not see its shortest steps.
    @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    def tuned_rate(self, method: str) -> float:
        return rate(self._contest("tuning", False), method, self.steps, self._settings, method in BASELINES)

    @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    def result(self, method: str, lr: float, seed: int) -> Result:
        if seed == 0 and not self._settings.quick:  # A device loads each kernel when it is first used.
            self._contest(None, False).run(method, lr, 2, seed)
        return self._contest("timed" if seed in self.timed else "untimed", True).run(method, lr, self.steps, seed)

    def enter(self, method: str) -> Entrant:
        lr = self.tuned_rate(method)
        results = [self.result(method, lr, seed) for seed in self._settings.seed_range]
        curves = [result.curves for result in results if result.curves]
        return Entrant(method, lr, self.steps, curves, [results[seed].run.seconds for seed in self.timed])
