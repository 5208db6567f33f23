"""Runs of several methods on one problem, from the same starts, on the same batches and schedule."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from pontryagin.comparison.tuning import Tuning, tune_rate
from pontryagin.comparison.watch import Curves, Watch
from pontryagin.control.losses import Loss, resolve_loss
from pontryagin.control.replay import RandomState
from pontryagin.training.batches import as_batches
from pontryagin.training.fit import fit
from pontryagin.training.methods import METHODS, Method
from pontryagin.training.run import Run
from pontryagin.training.schedule import Schedule
from pontryagin.training.validation import scorer


class Result(NamedTuple):
    """Scores are those of the weights that did best on validation."""

    val: float
    test: float
    run: Run
    curves: Curves | None = None


@dataclass
class Contest:
    """`model` is copied for each run, or is a function that builds one, called under each seed.

    If `checkpoints` is a folder, each run keeps a file there: a finished run is read from it, and a stopped one carries
    on. `watched` holds further data by name, which is scored at each validation. Neither counts in a run's seconds.
    """

    model: nn.Module | Callable[[], nn.Module]
    data: Any
    loss: str | Loss
    val: Any
    test: Any = None
    metric: Loss | None = None
    batch_size: int | None = None
    schedule: Schedule | None = None
    weight_decay: float = 0.0
    checks: int = 20  # Validations in each run
    methods: dict[str, Method] = field(default_factory=lambda: dict(METHODS))
    checkpoints: Path | None = None
    watched: dict[str, Any] = field(default_factory=dict)
    _results: dict[tuple[str, float, int, int], Result] = field(default_factory=dict)

    @property
    def full_batch(self) -> bool:
        return self.data is None or as_batches(self.data, self.batch_size, 0).per_epoch == 1

    def run(self, method: str, lr: float, steps: int, seed: int) -> Result:
        """Without `checkpoints` it always trains, so that its seconds are fresh."""
        path = self.checkpoints and self.checkpoints / f"{method}-rate{lr:g}-steps{steps}-seed{seed}.safetensors"
        measure = resolve_loss(self.metric or self.loss)
        with RandomState(torch.device("cpu")).replayed():
            torch.manual_seed(seed)
            model = copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model()
            if generator := getattr(self.data, "generator", None):
                generator.manual_seed(seed)
            watch = Watch(model, self.val, self.watched, measure, path) if self.watched else None
            run = fit(
                model,
                self.data,
                self.loss,
                val=watch or self.val,
                metric=self.metric,
                optimizer=lambda model: self.methods[method].build(model, lr, self.weight_decay),
                steps=steps,
                batch_size=self.batch_size,
                schedule=self.schedule,
                val_every=max(1, steps // self.checks),
                seed=seed,
                checkpoint=path,
                progress=False,
            )
        if run.stop_reason == "interrupted":
            raise KeyboardInterrupt
        assert run.best_val is not None
        on_test = scorer(model, self.test, measure, self.batch_size)
        self._results[method, lr, steps, seed] = result = Result(
            run.best_val, on_test() if on_test else run.best_val, run, watch.curves(run) if watch else None
        )
        return result

    def result(self, method: str, lr: float, steps: int, seed: int) -> Result:
        return self._results.get((method, lr, steps, seed)) or self.run(method, lr, steps, seed)

    def tune(self, method: str, steps: int, trials: int, most: int | None = None, start: float | None = None) -> Tuning:
        """By validation score, on the first seed."""
        return tune_rate(
            lambda lr: self.result(method, lr, steps, 0).val, start or self.methods[method].lr, trials, most
        )

    def steps_to(self, target: float, method: str, lr: float, seed: int, guess: int, most: int) -> float:
        """The budget, with the schedule fitted to it, that reaches `target` on test data; infinite if `most` does not.

        Budgets double or halve from `guess` until two bracket the target, and are then interpolated on log scales.
        """

        def error(steps: int) -> float:
            return self.result(method, lr, steps, seed).test

        short = long = min(guess, most)
        while not error(long) <= target:
            if long == most:
                return math.inf
            short, long = long, min(2 * long, most)
        while error(short) <= target:
            if short == 1:
                return 1
            short, long = short // 2, short
        if not (error(long) > 0 and error(short) < math.inf):
            return long
        return short * (long / short) ** (math.log(error(short) / target) / math.log(error(short) / error(long)))
