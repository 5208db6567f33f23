"""`fit`: train any model with any optimizer, over a budget."""

import math
import warnings
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset

from pontryagin.control.losses import Loss, resolve_loss
from pontryagin.control.replay import device_of
from pontryagin.control.tensors import placer
from pontryagin.errors import InputError
from pontryagin.models.perceptron import Perceptron
from pontryagin.optim.checks import check_not_constrained, check_not_sharded
from pontryagin.optim.coupled_emsa import CoupledEMSA
from pontryagin.optim.fast_emsa import FastEMSA
from pontryagin.optim.msa import EMSA
from pontryagin.training.backward import backward_pass
from pontryagin.training.batches import Batches, LoaderBatches, NoBatches, TensorBatches, as_batches
from pontryagin.training.guesses import compare_with_guesses
from pontryagin.training.inputs import caller, own_loss
from pontryagin.training.loop import Loop
from pontryagin.training.methods import make_optimizer
from pontryagin.training.progress import progress_bar
from pontryagin.training.run import Run
from pontryagin.training.schedule import Budget, Rates, Schedule
from pontryagin.training.steps import gradient_step, least_squares_step
from pontryagin.training.stopping import Stopping, largest_weight
from pontryagin.training.team import Team
from pontryagin.training.validation import Evaluator, scorer

DEFAULT_STEPS = 1000


def fit(
    model: nn.Module,
    data: Any = None,
    loss: str | Callable[..., Tensor] = "mse",
    *,
    val: Any = None,
    optimizer: Optimizer | str | Callable[[nn.Module], Optimizer] = "fast-emsa",
    steps: int | None = None,
    epochs: float | None = None,
    max_seconds: float | None = None,
    batch_size: int | None = None,
    schedule: Schedule | None = None,
    metric: Loss | None = None,
    val_every: int | None = None,
    target: float | None = None,
    patience: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    checkpoint: str | Path | None = None,
    checkpoint_seconds: float = 5.0,
    progress: bool | str = True,
) -> Run:
    """Train `model` in place, and leave it in evaluation mode with its best weights, after Ctrl-C too.

    Args:
        model: Any module that maps x to an output. Batches are moved to its device.
        data: A pair (x, y) of tensors or arrays, a Dataset, or a DataLoader of pairs. x and y may each be a tuple
            or a dict of them. x is spread over `forward`'s arguments if it needs several, or the keys name them.
        loss: "mse", "cross_entropy", "binary_cross_entropy", or a function (output, target) that gives a mean.
            Without `data`, a function of nothing, or of the model, that gives the loss of one step.
        val: Validation data in any of those forms, or a function of the model that gives a score. Lower is better.
        optimizer: An optimizer over the model, a function from the model to one, or a name such as "emsa" or "adamw".
        steps, epochs, max_seconds: The budget: whichever runs out first. 1,000 steps if none is given.
        batch_size: For tensors and Datasets: 128 under 5,000 rows, otherwise 512.
        schedule: "warmup-decay", "constant", a function from the share of the budget spent to a share of `lr`, or a
            PyTorch scheduler. By default "warmup-decay", except for methods that choose their own step length.
        metric: Scores validation batches in place of the loss.
        val_every: Steps between validations; by default a fortieth of the budget.
        target: Stop once the validation score is this low.
        patience: Stop after this many validations without a new best.
        tolerance: Stop once the training loss changes by less than this share from one window of steps to the next.
        seed: Decides the order of batches.
        checkpoint: A file to save to, and to carry on from if it exists. Needs (x, y) data.
        checkpoint_seconds: The time between saves.
        progress: Whether to show a bar, or the label to show it with.
    """
    positive = {"steps": steps, "epochs": epochs, "max_seconds": max_seconds, "batch_size": batch_size}
    for name, value in (positive | {"val_every": val_every, "patience": patience}).items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be above 0, not {value}.")
    if val is None and (target, patience, metric) != (None, None, None):
        raise ValueError("target, patience and metric apply to validation: give val= too.")
    if data is None:
        _check_without_data(epochs, batch_size, val, metric)
        batches: Batches = NoBatches()
        whole = own_loss(model, loss)
    else:
        batches = as_batches(data, batch_size, seed)
    loss, call = resolve_loss(loss), caller(model)

    def batch_loss(x: Any, y: Any) -> Tensor:
        return whole() if data is None else loss(call(x), y)

    if isinstance(model, Perceptron) and data is not None:
        return _fit_perceptron(model, batches, epochs)
    if checkpoint is not None and isinstance(batches, LoaderBatches):
        raise ValueError("checkpoint= needs data as (x, y): a place in a Dataset or DataLoader cannot be saved.")

    check_not_sharded(model.modules(), "fit")
    if data is not None:
        _shape_lazy_layers(model, batches)
    if isinstance(optimizer, type) and "model" not in signature(optimizer).parameters:
        optimizer = optimizer(model.parameters())
    elif not isinstance(optimizer, Optimizer):
        optimizer = make_optimizer(optimizer, model) if isinstance(optimizer, str) else optimizer(model)
    own, trained = set(model.parameters()), [p for group in optimizer.param_groups for p in group["params"]]
    outside = [tensor for tensor in trained if tensor not in own and tensor.requires_grad]
    if own.isdisjoint(trained):
        raise ValueError("The optimizer holds none of this model's parameters. Build it from the same model.")
    if not isinstance(optimizer, FastEMSA):
        check_not_constrained(model, optimizer.param_groups, type(optimizer).__name__)
    if isinstance(schedule, ReduceLROnPlateau) and val is None:
        raise ValueError("ReduceLROnPlateau follows the validation score: give val= too.")
    if not isinstance(ranks := getattr(optimizer, "distributed", True), bool):
        raise ValueError("fit trains on all ranks or on one. For a process group of your own, write the loop.")
    team = Team(device_of(model), alone=not ranks)
    team.copy_leader(model, outside)
    # Ranks whose loaders differ in length must still stop together.
    batches.per_epoch = int(team.agree(batches.per_epoch or (sum(1 for _ in batches.once()) if epochs else 0))) or None
    epoch_steps = math.ceil(epochs * (batches.per_epoch or 1)) if epochs else None
    most = min(filter(None, (steps, epoch_steps)), default=None if max_seconds else DEFAULT_STEPS)
    stagewise = isinstance(optimizer, EMSA)
    if schedule is None:
        monotone = isinstance(optimizer, EMSA | CoupledEMSA) and batches.per_epoch == 1
        self_paced = monotone or isinstance(optimizer, torch.optim.LBFGS)
        schedule = "constant" if self_paced else "warmup-decay"
    unbounded = isinstance(optimizer, EMSA) and not optimizer.adaptive

    if not isinstance(optimizer, CoupledEMSA):
        same_on_all_ranks = isinstance(batches, TensorBatches) or isinstance(data, Dataset)
        sharing = Team(device_of(model), stagewise or not ranks)
        step = gradient_step(optimizer, backward_pass(model, batch_loss, outside, sharing, same_on_all_ranks))
    elif data is None or team.size > 1:
        raise InputError("coupled-emsa fits (x, y) data in one process. For residuals of your own, use solve.")
    else:
        step = least_squares_step(optimizer, model, loss)

    loop = Loop(
        model,
        optimizer,
        batches,
        step,
        scorer(model, val, resolve_loss(metric or loss), batch_size),
        val_every,
        Budget(most, max_seconds),
        Rates(optimizer, schedule),
        Stopping(target, patience, tolerance, largest_weight(model) if unbounded else None),
        team,
        None if checkpoint is None else Path(checkpoint),
        checkpoint_seconds,
        outside,
        lambda: None if data is None else compare_with_guesses(model, batches.shuffled(), loss),
    )
    if not model.training:  # Otherwise parts that the user has put in evaluation mode stay so.
        model.train()
    label = progress if isinstance(progress, str) else "fit"
    with progress_bar(label if progress and team.leads else None) as show:
        run = loop.train(show)
    model.eval()
    if run.stop_reason == "steps" and most != steps and epochs:
        run.stop_reason = "epochs"
    if run.explanation and progress:
        warnings.warn(run.explanation, stacklevel=2)
    return run


def _check_without_data(epochs: float | None, batch_size: int | None, val: Any, metric: Loss | None) -> None:
    scores_batches = val is not None and not callable(val)
    if epochs or (batch_size and not scores_batches):
        raise ValueError("Without data there are no epochs or batches. Give steps= or max_seconds=.")
    if scores_batches and metric is None:
        raise ValueError("This loss cannot score validation data. Give metric= too, or a function of the model as val.")


def _shape_lazy_layers(model: nn.Module, batches: Batches) -> None:
    """They take their shapes from a first batch, which must count in no running statistics."""
    if not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return
    modes = {module: module.training for module in model.modules()}
    x, _ = placer(model)(next(batches.from_step(0)))
    try:
        Evaluator(model)(caller(model.eval()), x)
    finally:
        for module, training in modes.items():
            module.training = training


def _fit_perceptron(model: Perceptron, batches: Batches, epochs: float | None) -> Run:
    x, y = (torch.cat(parts) for parts in zip(*batches.once(), strict=True))
    model.epochs = math.ceil(epochs or model.epochs)
    model.fit(x, y)
    run = Run(stop_reason=model.stop_reason, best_step=len(model.history))
    for mistakes in model.history:
        run.record(step=run.steps + 1, seconds=None, loss=mistakes / len(x), mistakes=mistakes)
    return run
