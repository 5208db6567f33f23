"""The default recipe: choose a network on part of the training rows, then fit an ensemble of it on all of them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from pontryagin.control.layers import find_affine_layers
from pontryagin.control.replay import RandomState
from pontryagin.data.problem import Problem, Split, split_rows
from pontryagin.errors import InputError
from pontryagin.maximisers.sets import Binary, Sparse, Ternary, WeightSet
from pontryagin.models.constraints import confine
from pontryagin.models.networks import Architecture, Ensemble, Standardise
from pontryagin.tabular.scores import outputs_of, target_loss
from pontryagin.training.batches import default_batch_size
from pontryagin.training.fit import fit
from pontryagin.training.methods import METHODS, make_optimizer
from pontryagin.training.run import Run

CHECKPOINT_SECONDS = 2
_LEAST_STEPS = 400
_MEMORISING = 0.1  # Validation loss less training loss, where a constant guess has a loss of about 1
_CLEARLY_BETTER = 0.8
_SMALL_SHARE = 0.2
_MAX_WEIGHTS = 200_000_000
_COUPLED_DECAY = 1e-3  # Turns a decoupled weight decay into one of like strength for a term of the loss


@dataclass(frozen=True)
class Recipe:
    """The user's choices about training. None leaves one to the recipe."""

    method: str = "fast-emsa"
    network: str | None = None
    width: int | None = None
    depth: int | None = None
    activation: str | None = None
    lr: float | None = None
    weight_decay: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    ensemble: int | None = None
    seed: int = 0
    weights: str = "float"
    sparsity: float | None = None

    def weight_set(self) -> WeightSet | None:
        if self.sparsity is not None and self.weights not in ("ternary", "sparse"):
            raise InputError("--sparsity needs --weights ternary or --weights sparse.")
        if self.weights == "float":
            return None
        if self.method != "fast-emsa":
            raise InputError(f"{self.method} cannot keep weights {self.weights}. Leave out --method.")
        kind = {"binary": Binary, "ternary": Ternary, "sparse": Sparse}[self.weights]
        return kind() if self.sparsity is None else kind(self.sparsity)


class Candidate(NamedTuple):
    architecture: Architecture
    weight_decay: float
    steps: int

    def __str__(self) -> str:
        return f"{self.architecture}, weight decay {self.weight_decay:g}, {self.steps:,} steps"


@dataclass
class Trained:
    model: Ensemble
    chosen: Candidate
    validation_losses: dict[str, float]
    runs: list[Run]


def candidates_for(problem: Problem, recipe: Recipe) -> list[Candidate]:
    """A smooth network for precise data, and a strongly decayed one for noisy data."""
    images = problem.train.x.ndim > 2
    if recipe.network == "conv" and not images:
        raise InputError("A convolutional network needs images. For a table, use --network mlp or resnet.")
    width = 64 if len(problem.train.x) < 5000 else 128
    smooth, sturdy = Architecture("mlp", width, 3, "gelu"), Architecture("resnet", width, 3, "relu")
    defaults = [(smooth, 0.1), (sturdy, 0.5)]
    if images and recipe.network in (None, "conv"):
        defaults = [(Architecture("conv", 32, 2, "relu"), 0.1)]
    given: dict[str, Any] = {name: getattr(recipe, name) for name in ("width", "depth", "activation")}
    given = {name: value for name, value in (given | {"kind": recipe.network}).items() if value is not None}
    strength = 1 if METHODS[recipe.method].decoupled else _COUPLED_DECAY
    candidates = [
        Candidate(
            replace(architecture, **given),
            decay * strength if recipe.weight_decay is None else recipe.weight_decay,
            budget_for(problem, recipe)[0],
        )
        for architecture, decay in defaults
    ]
    largest = candidates[0].architecture
    if largest.width * (largest.width * largest.depth + problem.train.x[0].size) > _MAX_WEIGHTS or largest.depth > 1000:
        raise InputError(f"The limits are {_MAX_WEIGHTS:,} weights and a depth of 1,000. Lower --width or --depth.")
    return list(dict.fromkeys(candidates))


def gentler_than(candidate: Candidate, recipe: Recipe) -> list[Candidate]:
    """Shorter or more strongly decayed fits, for data that `candidate` memorises. The user's own choices stand."""
    return [
        candidate._replace(
            steps=recipe.steps or candidate.steps // shorter,
            weight_decay=candidate.weight_decay * (stronger if recipe.weight_decay is None else 1),
        )
        for shorter, stronger in ((4, 4), (16, 1))
    ]


def budget_for(problem: Problem, recipe: Recipe) -> tuple[int, int, int]:
    """Steps, batch size and ensemble members."""
    rows, images = len(problem.train.x), problem.train.x.ndim > 2
    batch = recipe.batch_size or (128 if images else default_batch_size(rows))
    steps = recipe.steps or max(_LEAST_STEPS, (4 if images else 2) * rows // batch)
    if recipe.method in ("emsa", "msa", "lbfgs"):  # An iteration of these costs ten or more ordinary steps.
        return recipe.steps or steps // 4, batch, recipe.ensemble or 1
    return steps, batch, recipe.ensemble or (1 if images else 4 if steps <= 2 * _LEAST_STEPS else 2)


def new_network(problem: Problem, architecture: Architecture, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    network = architecture.build(problem.train.x.shape[1:], sum(t.width for t in problem.encoding.targets))
    if isinstance(network[0], Standardise):
        network[0].adapt(torch.from_numpy(problem.train.x))
    return network


def constrain_network(network: nn.Module, weight_set: WeightSet) -> None:
    """The first and last layers lose the most accuracy for the least space, so they stay free if they are small."""
    layers = find_affine_layers(network)
    total = sum(layer.weight.numel() for layer in layers)
    for layer in layers:
        if layer in layers[1:-1] or layer.weight.numel() > _SMALL_SHARE * total:
            if not weight_set.most_nonzero(layer.weight.numel()):
                raise InputError("That --sparsity would zero every weight of a layer. Lower it, or raise --width.")
            confine(layer, weight_set)


def validation_split(problem: Problem, seed: int) -> tuple[Split, Split]:
    """Four fifths of the training rows to fit on, and a fifth to choose by."""
    x, y = problem.train
    classes = y[:, 0] if problem.encoding.targets[0].classes else None
    fitting, choosing = split_rows(len(x), len(x) // 5, seed + 1, classes)
    return Split(x[fitting], y[fitting]), Split(x[choosing], y[choosing])


def train(problem: Problem, recipe: Recipe, device: torch.device, checkpoints: Path | None) -> Trained:
    """The held-out rows take no part. With `checkpoints`, a second call carries on where the first was stopped."""
    candidates, loss = candidates_for(problem, recipe), target_loss(problem.encoding.targets)
    _, batch, members = budget_for(problem, recipe)

    def fit_one(label: str, candidate: Candidate, data: Split, number: int) -> tuple[nn.Sequential, Run]:
        seed = recipe.seed * 1000 + number
        with RandomState(device).replayed():
            network = new_network(problem, candidate.architecture, seed).to(device)
            if weight_set := recipe.weight_set():
                constrain_network(network, weight_set)
            run = fit(
                network,
                tuple(data),
                loss,
                optimizer=lambda model: make_optimizer(recipe.method, model, recipe.lr, candidate.weight_decay),
                steps=candidate.steps,
                batch_size=batch,
                seed=seed,
                checkpoint=checkpoints and checkpoints / f"{label.split(' of ')[0].replace(' ', '-')}.safetensors",
                checkpoint_seconds=CHECKPOINT_SECONDS,
                progress=label,
            )
        if run.stop_reason == "interrupted":
            raise KeyboardInterrupt
        if run.stop_reason == "diverged":
            remedy = "Raise --weight-decay, or use --method emsa" if recipe.method == "msa" else "Lower --lr"
            raise InputError(f"Training by {recipe.method} diverged at step {run.steps}. {remedy}.")
        return network, run

    losses: dict[Candidate, float] = {}

    def choose(among: list[Candidate]) -> Candidate:
        for candidate in among:
            if candidate not in losses:
                network, _ = fit_one(f"candidate {len(losses) + 1}", candidate, fitting, len(losses))
                scores = [
                    float(loss(*map(torch.from_numpy, (outputs_of(network, x), y)))) for x, y in (choosing, fitting)
                ]
                losses[candidate], gaps[candidate] = scores[0], scores[0] - scores[1]
        return min(losses, key=losses.__getitem__)

    chosen, gaps = candidates[0], dict[Candidate, float]()
    if len(candidates) > 1:
        fitting, choosing = validation_split(problem, recipe.seed)
        if gaps[chosen := choose(candidates)] > _MEMORISING:
            gentlest = choose(gentler_than(candidates[-1], recipe))
            # Candidates are scored singly, and averaging an ensemble undoes some memorising anyway.
            chosen = gentlest if losses[gentlest] < _CLEARLY_BETTER * losses[chosen] else chosen
    fitted = [fit_one(f"member {n + 1} of {members}", chosen, problem.train, n) for n in range(members)]
    return Trained(
        Ensemble([network for network, _ in fitted]).eval(),
        chosen,
        {str(c): value for c, value in losses.items()},
        [run for _, run in fitted],
    )
