"""The studies by name. Each is imported only when it is run."""

import importlib

from pontryagin.errors import InputError
from pontryagin.studies.outcome import Outcome, Settings

STUDIES = {
    "sine": "E-MSA needs far fewer iterations, and leaves the zero start",
    "saddle": "why the zero start stalls, and what frees a method from it",
    "rho": "too small a ρ diverges, and too large a one crawls",
    "mnist": "E-MSA is ahead by iteration, and behind on the clock",
    "fashion": "the same on Fashion-MNIST",
    "discrete": "binary and ternary networks reach 98% on MNIST in ten epochs",
    "momentum": "momentum crosses a narrow valley sooner than plain descent",
    "perceptron": "the perceptron keeps within its bound; XOR needs a hidden layer",
    "degradation": "deeper plain networks train worse, and residual ones do not",
    "ensemble": "a residual network acts as an ensemble of short paths",
    "shattered": "depth turns a plain network's gradient to white noise",
    "symmetry": "hidden units that start equal stay equal",
}


def run_study(name: str, settings: Settings) -> Outcome:
    if name not in STUDIES:
        raise InputError(f"There is no study {name!r}. Use one of {', '.join(STUDIES)}.")
    if name in ("mnist", "fashion"):
        return importlib.import_module("pontryagin.studies.images").run(name, settings)
    if settings.device != "cpu" or settings.checkpoints:
        raise InputError(f"Only mnist and fashion take `device` and `checkpoints`. Run {name} without them.")
    return importlib.import_module(f"pontryagin.studies.{name}").run(settings)
