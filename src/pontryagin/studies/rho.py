"""The sine with ρ fixed, from 0 upward."""

from collections.abc import Callable

from torch import nn

from pontryagin.optim.msa import EMSA
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import PAPER, enter, race_panels
from pontryagin.studies.sine_problem import sine_contest
from pontryagin.training.methods import Method


def _fixed(rho: float) -> Callable[[nn.Module, float, float], EMSA]:
    return lambda model, lr, _: EMSA(model, rho, lr=lr)


def run(settings: Settings) -> Outcome:
    steps, contest = settings.length(50, 14), sine_contest("normal")
    values = {f"ρ = {rho:g}": rho for rho in ((0, 1e4) if settings.quick else (0, 1, 30, 1e3, 1e4))}
    contest.methods |= {name: Method(_fixed(rho), 1.0) for name, rho in values.items()}
    runners = {name: enter(contest, name, steps, settings, tuned=False) for name in (*values, "emsa")}
    fixed = [runners[name] for name in values]
    blown = [r.name for r in fixed if all(result.run.stop_reason == "diverged" for result in r.results)]
    best = min(fixed, key=lambda runner: runner.test)
    findings = [
        Finding(
            "Too small a ρ diverges.", f"Diverged on every seed: {', '.join(blown) or 'none'}.", fixed[0].name in blown
        ),
        Finding(
            "Too large a ρ crawls. (Twice the best ρ's loss, or more.)",
            f"Test loss after {steps} iterations: {fixed[-1]}; best fixed {best}; automatic {runners['emsa']}.",
            fixed[-1].test >= 2 * best.test and fixed[-1].name not in blown,
        ),
    ]
    return Outcome(
        PAPER, findings, race_panels("E-MSA on the sine", runners), {n: r.figures() for n, r in runners.items()}
    )
