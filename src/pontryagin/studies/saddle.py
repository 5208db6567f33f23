"""The Hessian where gradient methods stall on the sine, with and without the authors' noise."""

from dataclasses import asdict

import torch

from pontryagin.analysis.hessian import curvature
from pontryagin.control.replay import RandomState
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import BASELINES, PAPER, best_baseline, race, race_panels
from pontryagin.studies.sine_problem import AUTHORS_NOISE, sine_contest, sine_data, sine_network
from pontryagin.training.fit import fit
from pontryagin.training.methods import make_optimizer


def run(settings: Settings) -> Outcome:
    steps, outcome = settings.length(200, 6), Outcome(PAPER, [], [])
    for label, noise in (("without noise", 0.0), (f"with noise of ±{AUTHORS_NOISE}", AUTHORS_NOISE)):
        runners, bends = race(sine_contest("zeros", noise), steps, settings), {}
        for name in BASELINES[-1:] if settings.quick else BASELINES:
            with RandomState(torch.device("cpu")).replayed():
                torch.manual_seed(0)
                model = sine_network("zeros", noise=noise)
            optimizer = make_optimizer(name, model, runners[name].lr)
            fit(
                model,
                sine_data(),
                optimizer=optimizer,
                steps=steps,
                batch_size=1000,
                schedule="constant",
                progress=False,
            )
            bends[name] = curvature(model, *sine_data(), tolerance=1e-2 if settings.quick else 1e-4)
        spectra = "; ".join(f"{name} {b.smallest:.2g} to {b.largest:.3g} ({b.verdict})" for name, b in bends.items())
        outcome.findings += [
            Finding(
                f"From zero, {label}, gradient methods stall near a saddle, not a minimum.",
                f"Eigenvalues after {steps} iterations: {spectra}.",
                all(bend.verdict == "saddle" for bend in bends.values()),
            ),
            Finding(
                f"From zero, {label}, E-MSA gets further. (A tenth of the loss, or less.)",
                f"Test loss: {runners['emsa']}; best baseline {best_baseline(runners)}; {runners['fast-emsa']}.",
                runners["emsa"].test <= best_baseline(runners).test / 10,
            ),
        ]
        outcome.panels += race_panels(f"From zero, {label}", runners)
        outcome.figures[label] = {n: r.figures() | (asdict(bends[n]) if n in bends else {}) for n, r in runners.items()}
    return outcome
