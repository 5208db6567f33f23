"""The paper's convolutional network on MNIST or Fashion-MNIST, over the first epoch."""

from statistics import median

import numpy as np

from pontryagin.report.panels import Panel
from pontryagin.studies.image_race import ENTRANTS, SPLITS, Entrant, ImageRace
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import BASELINES, PAPER


def _best_baseline(entrants: dict[str, Entrant], split: str) -> Entrant:
    return min((entrants[name] for name in BASELINES), key=lambda entrant: median(entrant.last(split)))


def _by_iteration(entrants: dict[str, Entrant], split: str, steps: int) -> Finding:
    return Finding(
        f"E-MSA is ahead by iteration, on {split} data.",
        f"Loss after {steps} iterations: {'; '.join(entrant.summary(split) for entrant in entrants.values())}.",
        median(entrants["emsa"].last(split)) < median(_best_baseline(entrants, split).last(split)),
    )


def _on_the_clock(entrants: dict[str, Entrant], split: str) -> Finding:
    best, emsa = _best_baseline(entrants, split), entrants["emsa"]
    seconds, theirs = median(best.seconds), median(best.last(split))
    by_then = float(np.interp(seconds, *emsa.curve("seconds", split)))
    return Finding(
        f"E-MSA is behind on the clock, on {split} data.",
        f"{best.name} ends in {seconds:.2g} s at a loss of {theirs:.2g}. E-MSA is then no better than {by_then:.2g}, "
        f"and needs {median(emsa.seconds):.3g} s; FastEMSA {median(entrants['fast-emsa'].seconds):.2g} s.",
        by_then > theirs,
    )


def run(name: str, settings: Settings) -> Outcome:
    race = ImageRace(name, settings)
    entrants = {method: race.enter(method) for method in ENTRANTS}
    findings = [_by_iteration(entrants, split, race.steps) for split in SPLITS]
    findings += [_on_the_clock(entrants, split) for split in SPLITS]
    panels = [
        Panel(
            name,
            label,
            f"{split} loss",
            {method: entrant.curve(axis, split) for method, entrant in entrants.items()},
            log_x=axis == "seconds",
            log_y=True,
        )
        for split in SPLITS
        for axis, label in (("step", "iterations"), ("seconds", "seconds"))
    ]
    figures = {method: entrant.figures() for method, entrant in entrants.items()}
    return Outcome(PAPER, findings, panels, figures | {"rows scored": race.scored})
