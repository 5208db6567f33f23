"""NIST's 27 nonlinear regressions, from both starts: the certified digits that `solve` and SciPy's `least_squares` get.

The files are those of the Statistical Reference Datasets, in `nist/` under the data folder.
"""

import math
import re

import numpy as np
import torch
from scipy.optimize import least_squares
from shared import DATA, save

import pontryagin as pt

WANTED_DIGITS, WANTED_ERROR_DIGITS = 6, 3
TAU = 2 * math.pi


def _decays(b, x):
    return sum(b[k] * (-b[k + 1] * x).exp() for k in range(0, len(b), 2))


def _peaks(b, x):
    return _decays(b[:2], x) + sum(b[k] * (-(((x - b[k + 1]) / b[k + 2]) ** 2)).exp() for k in (2, 5))


def _rational(b, x):
    degree = len(b) // 2
    return sum(b[k] * x**k for k in range(degree + 1)) / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def _seasons(b, x):
    cycles = ((12, b[1], b[2]), b[3:6], b[6:])
    return b[0] + sum(
        cosine * (TAU * x / period).cos() + sine * (TAU * x / period).sin() for period, cosine, sine in cycles
    )


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    **dict.fromkeys(("BoxBOD", "Misra1a"), lambda b, x: b[0] * (1 - (-b[1] * x).exp())),
    **dict.fromkeys(("Chwirut1", "Chwirut2"), lambda b, x: (-b[0] * x).exp() / (b[1] + b[2] * x)),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _seasons,
    "Eckerle4": lambda b, x: b[0] / b[1] * (-(((x - b[2]) / b[1]) ** 2) / 2).exp(),
    **dict.fromkeys(("Gauss1", "Gauss2", "Gauss3"), _peaks),
    **dict.fromkeys(("Hahn1", "Kirby2", "Thurber"), _rational),
    **dict.fromkeys(("Lanczos1", "Lanczos2", "Lanczos3"), _decays),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * (b[1] / (x + b[2])).exp(),
    "MGH17": lambda b, x: b[0] + b[1] * (-x * b[3]).exp() + b[2] * (-x * b[4]).exp(),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, time, heat: b[0] - b[1] * time * (-b[2] * heat).exp(),  # Of log y
    "Rat42": lambda b, x: b[0] / (1 + (b[1] - b[2] * x).exp()),
    "Rat43": lambda b, x: b[0] / (1 + (b[1] - b[2] * x).exp()) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - (b[2] / (x - b[3])).atan() / math.pi,
}


def digits(found, certified):
    error = float((torch.as_tensor(found) / certified - 1).abs().nan_to_num(1).max())
    return -math.log10(min(max(error, 1e-11), 1))


def attempts(name):
    text = (DATA / "nist" / f"{name}.dat").read_text()
    *starts, values, errors = torch.tensor(np.loadtxt(re.findall(r"^ *b\d+ *=(.*)", text, re.MULTILINE))).T
    y, *x = torch.tensor(np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:])).T

    def residual(b):
        return MODELS[name](b, *x) - (y.log() if name == "Nelson" else y)

    for start in starts:
        b = torch.nn.Parameter(start.clone())
        run = pt.solve({"b": b}, lambda b=b: residual(b), progress=False)
        peer = least_squares(
            lambda b: residual(torch.tensor(b)).numpy(),
            start.numpy(),
            lambda b: torch.func.jacfwd(residual)(torch.tensor(b)).numpy(),
            **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15),
            max_nfev=5000,
        )
        error_digits = digits(run.standard_errors.get("b", 0.0), errors)
        yield {"solve": digits(b.detach(), values), "scipy": digits(peer.x, values), "standard_errors": error_digits}


if __name__ == "__main__":
    results = {name: list(attempts(name)) for name in MODELS}
    save("nist", results)
    for column, wanted in {
        "solve": WANTED_DIGITS,
        "scipy": WANTED_DIGITS,
        "standard_errors": WANTED_ERROR_DIGITS,
    }.items():
        missed = [f"{name}/{n}" for name, both in results.items() for n, r in enumerate(both, 1) if r[column] < wanted]
        print(f"{column}: {wanted} digits on {2 * len(results) - len(missed)} of {2 * len(results)}; not on {missed}")
