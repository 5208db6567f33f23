"""`compare`: methods side by side on the user's own problem, with equal tuning budgets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from torch import nn

from pontryagin.comparison.contest import Contest
from pontryagin.control.losses import Loss
from pontryagin.files import finite_json
from pontryagin.report.panels import Panel, draw
from pontryagin.report.text import aligned, median_and_range
from pontryagin.training.inputs import can_call
from pontryagin.training.methods import method_name
from pontryagin.training.progress import progress_bar
from pontryagin.training.schedule import Schedule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_METHODS = ("fast-emsa", "adamw", "nesterov")
_LONGEST_BUDGET = 16


@dataclass
class Entry:
    """One method. Lists hold a value for each seed; the curve is that of the median seed."""

    method: str
    lr: float | None
    val: list[float]
    test: list[float]
    seconds: list[float]
    tuning: dict[float, float] = field(default_factory=dict)
    lr_at_edge: bool = False
    curve_seconds: list[float] = field(default_factory=list)
    curve_val: list[float] = field(default_factory=list)
    seconds_to_target: list[float] = field(default_factory=list)


@dataclass
class Comparison:
    """Prints as a table of medians and ranges. Without test data, each entry's `test` is empty."""

    entries: list[Entry]
    steps: int
    measure: str = "error"
    target: float | None = None

    def __getitem__(self, method: str) -> Entry:
        return {entry.method: entry for entry in self.entries}[method]

    def __str__(self) -> str:
        rows = [("method", "lr", f"validation {self.measure}", f"test {self.measure}", "seconds", "seconds to target")]
        for entry in sorted(self.entries, key=lambda entry: median(entry.val)):
            rate = "" if entry.lr is None else f"{entry.lr:.2g}" + " (edge of grid)" * entry.lr_at_edge
            figures = (entry.val, entry.test, entry.seconds, entry.seconds_to_target)
            rows.append((entry.method, rate, *(median_and_range(values) if values else "" for values in figures)))  # type: ignore[arg-type]
        return aligned(list(zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)))

    def as_json(self) -> dict[str, Any]:
        return finite_json(asdict(self))

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Validation error against seconds. Saved as well if `path` is given."""
        series: dict[str, Any] = {e.method: (e.curve_seconds, e.curve_val) for e in self.entries if e.curve_val}
        levels = {entry.method: median(entry.val) for entry in self.entries if not entry.curve_val}
        figure = draw(
            [Panel(f"{self.steps:,} steps each", "seconds", f"validation {self.measure}", series, levels=levels)]
        )
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure


def compare(
    model: nn.Module | Callable[[], nn.Module],
    data: Any,
    loss: str | Loss = "mse",
    *,
    val: Any,
    test: Any = None,
    methods: Sequence[str] = DEFAULT_METHODS,
    steps: int = 600,
    trials: int = 5,
    seeds: int = 3,
    rates: Mapping[str, float] | None = None,
    target: float | None = None,
    batch_size: int | None = None,
    schedule: Schedule | None = None,
    metric: Loss | None = None,
    weight_decay: float = 0.0,
    progress: bool = True,
) -> Comparison:
    """Train by each method from the same starts, on the same batches and schedule. The model is not changed.

    Args:
        model: A model, whose weights are every run's start, or a function that builds one for each seed.
        data, loss, val, batch_size, schedule, metric: As for `fit`. If `data` is None, `loss` takes the model.
        test: Data that takes no part in tuning, in any form that `val` takes.
        methods: Names: fast-emsa, coupled-emsa, emsa, msa, gradient-msa, sgd, nesterov, adagrad, adam, adamw, muon,
            soap, lbfgs.
        steps: The length of each run.
        trials: Runs that each method gets to choose its learning rate on validation data.
        seeds: Runs of each method at its chosen rate, which give the median and range.
        rates: Learning rates for the methods that are not to be tuned.
        target: Also find the seconds to this test score, with the schedule fitted to budgets of up to 16 × `steps`.
        weight_decay: Given to each method, to apply in its own way. L-BFGS adds λ/2 ‖W‖² to the loss.
        progress: Whether to show a bar.
    """
    if min(steps, trials, seeds, len(methods)) < 1 or val is None:
        raise ValueError("A comparison needs validation data, and at least one step, trial, seed and method.")
    if data is None and not can_call(loss, model):
        raise ValueError("Each run has a model of its own, so the loss must take it: loss=lambda model: ...")
    names = list(dict.fromkeys(map(method_name, methods)))
    fixed = {method_name(name): rate for name, rate in (rates or {}).items()}
    contest = Contest(model, data, loss, val, test, metric, batch_size, schedule, weight_decay)
    if "lbfgs" in names and not contest.full_batch:
        raise ValueError("L-BFGS needs the full batch. Raise the batch size to the number of rows, or leave it out.")
    for name in names:  # Finds a method that cannot run before any time is spent, and warms caches for the first.
        contest.run(name, contest.methods[name].lr, 2, 0)
    entries = []
    with progress_bar("compare" if progress else None) as show:
        for name in names:
            entries.append(_enter(contest, name, fixed.get(name), steps, trials, seeds, target))
            show(len(entries) / len(names), median(entries[-1].val))
    return Comparison(entries, steps, target=target)


def _enter(
    contest: Contest, name: str, lr: float | None, steps: int, trials: int, seeds: int, target: float | None
) -> Entry:
    tuning = None
    if lr is None and name in ("lbfgs", "emsa", "msa"):  # These choose their own step length.
        lr = 1.0
    elif lr is None:
        lr = (tuning := contest.tune(name, steps, trials)).best
    results = [contest.result(name, lr, steps, seed) for seed in range(seeds)]
    entry = Entry(
        name,
        lr,
        [r.val for r in results],
        [r.test for r in results if contest.test is not None],
        [r.run.seconds for r in results],
    )
    if tuning:
        entry.tuning, entry.lr_at_edge = dict(sorted(tuning.scores.items())), tuning.at_edge
    history = sorted(results, key=lambda result: result.val)[seeds // 2].run.history
    for seconds, score in zip(history["seconds"], history["val"], strict=True):
        if score is not None:
            entry.curve_seconds.append(seconds)
            entry.curve_val.append(score)
    for seed in range(seeds) if target is not None else ():
        needed = contest.steps_to(target or 0, name, lr, seed, steps, _LONGEST_BUDGET * steps)
        entry.seconds_to_target.append(
            contest.result(name, lr, math.ceil(needed), seed).run.seconds if needed < math.inf else needed
        )
    return entry
