"""Methods against tuned baselines, by iteration and by the clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from pontryagin.comparison.contest import Contest, Result
from pontryagin.report.panels import Panel
from pontryagin.report.text import median_and_range
from pontryagin.studies.outcome import Settings

PAPER = "Li, Chen, Tai and E, Maximum Principle Based Algorithms for Deep Learning, JMLR 2018"
BASELINES = ("sgd", "adagrad", "adam")


@dataclass
class Runner:
    """One method's runs, a seed each."""

    name: str
    lr: float
    results: list[Result]

    @property
    def test(self) -> float:
        return median(result.test for result in self.results)

    @property
    def seconds(self) -> float:
        return median(result.run.seconds for result in self.results)

    def curve(self, axis: str) -> tuple[list[Any], list[Any]]:
        """The median seed's validation loss against "step" or "seconds"."""
        history = sorted(self.results, key=lambda result: result.val)[len(self.results) // 2].run.history
        checked = [place for place, score in enumerate(history["val"]) if score is not None]
        return [history[axis][place] for place in checked], [history["val"][place] for place in checked]

    def figures(self) -> dict[str, Any]:
        return {"lr": self.lr, "test": [r.test for r in self.results], "seconds": [r.run.seconds for r in self.results]}

    def __str__(self) -> str:
        return f"{self.name} {median_and_range([result.test for result in self.results], '.2g')}"


def rate(contest: Contest, name: str, steps: int, settings: Settings, tuned: bool) -> float:
    """A tuned method's grid grows until its best rate is not at the edge."""
    if tuned and not settings.quick:
        return contest.tune(name, steps, trials=4, most=10).best
    return contest.methods[name].lr


def enter(contest: Contest, name: str, steps: int, settings: Settings, tuned: bool) -> Runner:
    lr = rate(contest, name, steps, settings, tuned)
    return Runner(name, lr, [contest.result(name, lr, steps, seed) for seed in settings.seed_range])


def race(
    contest: Contest, steps: int, settings: Settings, ours: Sequence[str] = ("emsa", "fast-emsa")
) -> dict[str, Runner]:
    return {name: enter(contest, name, steps, settings, tuned=name in BASELINES) for name in (*BASELINES, *ours)}


def best_baseline(runners: dict[str, Runner]) -> Runner:
    return min((runners[name] for name in BASELINES), key=lambda runner: runner.test)


def race_panels(title: str, runners: dict[str, Runner]) -> list[Panel]:
    return [
        Panel(
            title,
            label,
            "validation loss",
            {name: r.curve(axis) for name, r in runners.items()},
            log_x=axis == "seconds",
            log_y=True,
        )
        for axis, label in (("step", "iterations"), ("seconds", "seconds"))
    ]
