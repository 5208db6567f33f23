"""MNIST or Fashion-MNIST as tensors, with validation rows taken from the training rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from pontryagin.data.named import fetch
from pontryagin.data.problem import Reading, Split, load_problem
from pontryagin.errors import InputError
from pontryagin.studies.outcome import Settings
from pontryagin.training.devices import usable_device


class ImageSplits(NamedTuple):
    train: tuple[Tensor, Tensor]
    val: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: int


def image_splits(name: str, settings: Settings) -> ImageSplits:
    device = usable_device(settings.device)
    problem = load_problem(settings.data or fetch(name), Reading(task="classification"), seed=0)
    if not problem.encoding.image_shape:
        raise InputError(f"{settings.data} holds a table. Give `data` a folder of idx files.")
    rows = min(100 if settings.quick else 1000, len(problem.train.x) // 5)

    def tensors(split: Split, part: slice) -> tuple[Tensor, Tensor]:
        x, y = torch.from_numpy(split.x[part]), torch.from_numpy(split.y[part, 0]).long()
        return x.to(device).float() / 255, y.to(device)

    return ImageSplits(
        tensors(problem.train, slice(rows, None)),
        tensors(problem.train, slice(rows)),
        tensors(problem.test, slice(None)),
        problem.encoding.targets[0].width,
    )
