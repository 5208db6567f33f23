"""A residual network as an ensemble of short paths."""

import itertools
from statistics import fmean, median

import torch
from torch import nn

from pontryagin.analysis import lesion, path_gradients, reorder
from pontryagin.report.panels import Panel
from pontryagin.studies.digits_problem import deep_network, digits, error_rate
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.training.fit import fit

_SOURCE = (
    "Veit, Wilber and Belongie, Residual Networks Behave Like Ensembles of Relatively Shallow Networks, NeurIPS 2016"
)


def _across_seeds(curves: list[list[float]]) -> list[float]:
    return [median(values) for values in zip(*curves, strict=True)]


def _largest_rise(values: list[float]) -> float:
    return max(after - before for before, after in itertools.pairwise(values))


def run(settings: Settings) -> Outcome:
    (train, test), depth, samples = digits(), 6 if settings.quick else 24, 2 if settings.quick else 20

    def trained(blocks: int, skip: bool, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        model = deep_network(blocks, skip)
        fit(
            model,
            train,
            "cross_entropy",
            optimizer="nesterov",
            steps=settings.length(400, 20),
            seed=seed,
            progress=False,
        )
        return model

    residual = [trained(depth, True, seed) for seed in settings.seed_range]
    cuts = [lesion(model, *test, error_rate, samples=samples) for model in residual]
    plain = [lesion(trained(6, False, seed), *test, error_rate, samples=0) for seed in settings.seed_range]
    swaps = [reorder(model, *test, error_rate, samples=samples) for model in residual]
    shares = _across_seeds(
        [path_gradients(model, *test, "cross_entropy", samples=samples).shares for model in residual]
    )
    one = {
        k: _across_seeds([[c.intact, *c.without.values()] for c in found])
        for k, found in (("residual", cuts), ("plain", plain))
    }
    many = {
        "removed": ([0, *cuts[0].by_count], _across_seeds([[c.intact, *c.by_count.values()] for c in cuts])),
        "pairs swapped": ([0, *swaps[0].by_count], _across_seeds([[s.intact, *s.by_count.values()] for s in swaps])),
    }
    short = sum(shares[: depth // 3 + 1]) / sum(shares)
    findings = [
        Finding(
            "Losing a block barely harms a residual network (under 2 points), and ruins a plain one (over 50% error).",
            "; ".join(
                f"{kind}: {errors[0]:.1%} intact, {fmean(errors[1:]):.1%} with a block gone"
                for kind, errors in one.items()
            )
            + ".",
            fmean(one["residual"][1:]) < one["residual"][0] + 0.02 and fmean(one["plain"][1:]) > 0.5,
        ),
        Finding(
            "Error rises smoothly with more removals or swaps. (No step is half of the whole rise.)",
            "; ".join(
                f"{n[-1]} {kind}: {e[-1]:.1%}, in steps of at most {_largest_rise(e):.1%}"
                for kind, (n, e) in many.items()
            )
            + ".",
            all(0 < _largest_rise(errors) < (errors[-1] - errors[0]) / 2 for _, errors in many.values()),
        ),
        Finding(
            "Short paths carry most of the gradient.",
            f"Paths through at most {depth // 3} of {depth} branches carry {short:.0%}; most take about {depth // 2}.",
            short > 0.5,
        ),
    ]
    panels = [
        Panel(
            "One block removed",
            "block (0: none)",
            "test error",
            {k: (list(range(len(e))), e) for k, e in one.items()},
            log_y=False,
        ),
        Panel("Residual network", "blocks", "test error", dict(many), log_y=False),
        Panel(
            "Gradient by path length", "branches taken", "share", {"": (list(range(depth + 1)), shares)}, log_y=False
        ),
    ]
    return Outcome(_SOURCE, findings, panels)
