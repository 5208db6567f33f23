"""Networks with embeddings, trained side by side as one model by `FastEMSA`, and stopped by cross-validation."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from pontryagin.models.embedding import Embedding, graded_columns
from pontryagin.optim.fast_emsa import FastEMSA
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.part import SEEN_SHARE, Part
from pontryagin.tabular.scores import weighted_loss
from pontryagin.tabular.trainer import Trainer
from pontryagin.training.run import Run

FEWEST_ROWS = 25
_LR, _WEIGHT_DECAY = 0.07, 0.15
_PACES = (4.0, 2.0, 8.0, 1.0, 6.0)  # Some tables want rough curves and some smooth, and a mix does best.
_MOST_CURVES = 100
_CHECKS, _PATIENCE = 40, 6
_LAST_STEPS, _LAST_RATE, _FEWEST_LAST_STEPS = 0.3, 0.5, 20  # The first two are shares of what went before.


class _Bag(nn.Module):
    """Members that share each batch, and a running mean of their weights, which is what is scored and kept."""

    steps: Tensor

    def __init__(self, members: list[nn.Sequential], span: int) -> None:
        super().__init__()
        self.members, self._span = nn.ModuleList(members), span
        self.means = copy.deepcopy(self.members).requires_grad_(False)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            with torch.no_grad():
                share = (4 / (4 + self.steps)).clamp_min(1 / self._span)
                for mean, weight in zip(self.means.parameters(), self.members.parameters(), strict=True):
                    mean.lerp_(weight, share)
                self.steps += 1
        return torch.stack([member(x) for member in self.members], 1)


def _fit_bag(trainer: Trainer, label: str, bag: _Bag, rows: Rows, rate: float, **options: Any) -> Run:
    recipe, weights = trainer.recipe, rows.weights_for(len(bag.members))
    lr = rate * (_LR if recipe.lr is None else recipe.lr)
    decay = _WEIGHT_DECAY if recipe.weight_decay is None else recipe.weight_decay
    return trainer.fit(
        label,
        bag,
        (rows.x, torch.cat([rows.y, weights / weights.mean()], 1)),
        weighted_loss(rows.targets),
        optimizer=lambda _: FastEMSA(bag.members, lr, weight_decay=decay),
        batch_size=recipe.budget(rows.x.shape)[1],
        **options,
    )


@dataclass(kw_only=True)
class DeepFit(Part):
    trainer: Trainer
    steps: int

    @classmethod
    def fitted(cls, rows: Rows, trainer: Trainer) -> Self:
        (steps, _, count), curves = trainer.recipe.budget(rows.x.shape), len(graded_columns(rows.x))
        architecture = replace(trainer.recipe.architecture(rows.x.shape), curved=curves * (curves <= _MOST_CURVES))
        torch.default_generator.manual_seed(1000 * rows.seed)
        members = [architecture.build(rows.x.shape[1:], sum(rows.widths)) for _ in range(count)]
        for number, member in enumerate(members):
            assert isinstance(member[0], Embedding)
            member[0].adapt(rows.x, _PACES[number % len(_PACES)])
        every, judged = max(1, steps // _CHECKS), rows[rows.folds < count]
        bag = _Bag(members, every)
        means: list[Any] = list(bag.means)
        checks = {"val": lambda _: judged.losses(judged.out_of_fold(means)).mean(), "val_every": every}
        run = _fit_bag(trainer, "networks", bag, rows, 1, steps=steps, seed=rows.seed, patience=_PATIENCE, **checks)
        if run.stop_reason == "stalled":
            warnings.warn(run.explanation, stacklevel=2)
        bag.means.requires_grad_()
        unseen = rows.out_of_fold(means)
        return cls("deep", [architecture] * count, means, unseen, [run.history], trainer=trainer, steps=run.best_step)

    def learn(self, rows: Rows) -> None:
        steps = max(_FEWEST_LAST_STEPS, round(_LAST_STEPS * self.steps))
        _fit_bag(self.trainer, "all rows", _Bag(self.networks, 1), rows, _LAST_RATE, steps=steps, seed=rows.seed + 1)
        self.refresh_unseen(rows, SEEN_SHARE)
