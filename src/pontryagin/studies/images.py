"""The paper's convolutional network on MNIST or Fashion-MNIST, over the first epoch."""

import numpy as np
import torch
from torch import Tensor

from pontryagin.data.errors import InputError
from pontryagin.data.named import fetch
from pontryagin.data.problem import Reading, Split, load_problem
from pontryagin.models.residual import resnet_conv
from pontryagin.studies.outcome import Finding, Outcome, Settings
from pontryagin.studies.race import PAPER, best_baseline, race, race_panels
from pontryagin.training.contest import Contest


def run(name: str, settings: Settings) -> Outcome:
    problem = load_problem(settings.data or fetch(name), Reading(task="classification"), seed=0)
    if not (shape := problem.encoding.image_shape):
        raise InputError(f"{settings.data} holds a table. Give --data a folder of idx files.")
    rows, batch = min(100 if settings.quick else 1000, len(problem.train.x) // 5), 10 if settings.quick else 100

    def tensors(split: Split, part: slice) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(split.x[part]).float() / 255, torch.from_numpy(split.y[part, 0]).long()

    contest = Contest(
        lambda: resnet_conv(shape[0], problem.encoding.targets[0].width, size=(shape[1], shape[2])).to(  # type: ignore[call-overload]
            memory_format=torch.channels_last
        ),
        tensors(problem.train, slice(rows, None)),
        "cross_entropy",
        val=tensors(problem.train, slice(rows)),
        test=tensors(problem.test, slice(2 * rows)),
        batch_size=batch,
        checks=10,
    )
    steps = settings.length((len(problem.train.x) - rows) // batch, 3)
    runners = race(contest, steps, settings)
    best, emsa = best_baseline(runners), runners["emsa"]
    by_then, theirs = float(np.interp(best.seconds, *emsa.curve("seconds"))), best.curve("seconds")[1][-1]
    findings = [
        Finding(
            "E-MSA is ahead by iteration.",
            f"Test loss after {steps} iterations: {emsa}; best baseline {best}; {runners['fast-emsa']}.",
            emsa.test < best.test,
        ),
        Finding(
            "E-MSA is behind on the clock.",
            f"{best.name} ends in {best.seconds:.0f} s at a validation loss of {theirs:.2g}. E-MSA is then no better "
            f"than {by_then:.2g}, and needs {emsa.seconds:.0f} s; FastEMSA {runners['fast-emsa'].seconds:.0f} s.",
            by_then > theirs,
        ),
    ]
    return Outcome(PAPER, findings, race_panels(name, runners), {n: r.figures() for n, r in runners.items()})
