"""Draws the README's figure: the solution of its example, and the recorded errors against seconds."""

import re
from itertools import accumulate

import torch
from equation_problems import grid
from equations import METHODS, OWN_SECONDS, curves, saved
from matplotlib.figure import Figure
from PIL import Image
from shared import ROOT

import pontryagin as pt

LABELS = {
    "solve": "pt.solve",
    "no-corrections": "without corrections",
    "adam-lbfgs": "Adam, then L-BFGS",
    "soap": "SOAP",
    "broyden": "scimba's Broyden",
    "torchzero-lm": "torchzero's LM",
    "torch-lm": "Levenberg-Marquardt",
    "natural-gradient": "natural gradients",
}


def draw_solution(axes):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    torch.manual_seed(0)
    exec(next(block for block in blocks if "pt.solve(" in block), scope := {"torch": torch, "pt": pt})
    values = scope["net"](grid((-1.0, -1.0), (1.0, 1.0), 100).double()).detach().reshape(100, 100)
    axes.contourf(values.T, 14, extent=(-1, 1, -1, 1), cmap="RdBu_r")
    axes.set(title="The solution", xticks=(-1, 0, 1), yticks=(-1, 0, 1), aspect="equal")


def draw_errors(axes, task):
    for number, method in enumerate(METHODS):
        if curve := curves(saved(), task, method, OWN_SECONDS[task] if method == "solve" else None)[1].get("0"):
            seconds, errors = zip(*curve, strict=True)
            width = 2.5 if method == "solve" else 1.2
            axes.loglog(seconds, list(accumulate(errors, min)), f"C{number}", label=LABELS[method], linewidth=width)
    axes.set(title=f"{task.title()}: least relative error so far", xlabel="seconds on one core", xlim=(0.3, None))
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    figure, path = Figure((11, 3.1), layout="constrained"), ROOT / "docs" / "figures" / "solve.png"
    picture, first, second = figure.subplots(1, 3, width_ratios=(2, 3, 3))
    draw_solution(picture)
    draw_errors(first, "poisson")
    draw_errors(second, "burgers")
    lines = {line.get_label(): line for axes in (first, second) for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)
