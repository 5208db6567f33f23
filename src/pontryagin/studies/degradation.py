"""Training error against depth, for plain and residual networks."""

from functools import partial

from pontryagin.comparison.contest import Contest
from pontryagin.report.panels import Panel
from pontryagin.studies.digits_problem import deep_network, digits, error_rate
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import enter


def run(settings: Settings) -> Outcome:
    (train, _), steps = digits(), settings.length(200, 10)
    depths, errors = [2, 8] if settings.quick else [4, 8, 16, 32], {}
    kinds = {"plain": (False, "nesterov"), "residual": (True, "nesterov"), "plain, FastEMSA": (False, "fast-emsa")}
    for kind, (skip, method) in kinds.items():
        # The claim is about training error, so that is also what the rate is tuned on.
        contests = [
            Contest(partial(deep_network, d, skip), train, "cross_entropy", train, metric=error_rate, checks=2)
            for d in depths
        ]
        errors[kind] = [
            enter(contest, method, steps, settings, tuned=method == "nesterov").test for contest in contests
        ]

    def across(kind: str) -> str:
        return ", ".join(f"{error:.1%} at depth {depth}" for depth, error in zip(depths, errors[kind], strict=True))

    findings = [
        Finding(
            "Deeper plain networks have higher training error. (By 2 points or more.)",
            f"By tuned SGD with Nesterov momentum: {across('plain')}. By FastEMSA: {across('plain, FastEMSA')}.",
            errors["plain"][-1] >= errors["plain"][0] + 0.02,
        ),
        Finding(
            "Deeper residual networks do not.",
            f"{across('residual')}.",
            errors["residual"][-1] < errors["residual"][0] + 0.02,
        ),
    ]
    panel = Panel(
        f"After {steps} steps", "depth", "training error", {k: (depths, e) for k, e in errors.items()}, log_y=False
    )
    return Outcome(
        "He, Zhang, Ren and Sun, Deep Residual Learning for Image Recognition, CVPR 2016", findings, [panel], errors
    )
