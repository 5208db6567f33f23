"""Plain networks, one after another: for images, and for a network, method or set of weights that the user names."""

import torch
from torch import nn

from pontryagin.compression.constrain import constrain
from pontryagin.errors import InputError
from pontryagin.maximisers.sets import WeightSet
from pontryagin.models.networks import Architecture, Standardise
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.part import Part
from pontryagin.tabular.scores import target_loss, weighted_loss
from pontryagin.tabular.trainer import Trainer
from pontryagin.training.methods import METHODS, make_optimizer

_WEIGHT_DECAY = 0.1
_COUPLED_DECAY = 1e-3  # Turns a decoupled weight decay into one of like strength for a term of the loss
_SMALL_SHARE = 0.2


def new_network(architecture: Architecture, x: torch.Tensor, outputs: int, seed: int) -> nn.Sequential:
    torch.default_generator.manual_seed(seed)
    network = architecture.build(x.shape[1:], outputs)
    if isinstance(network[0], Standardise):
        network[0].adapt(x)
    return network


def constrain_network(network: nn.Module, weight_set: WeightSet) -> None:
    """The first and last layers lose the most accuracy for the least space, so they stay free if they are small."""
    sizes = {name: tensor.numel() for name, tensor in network.named_parameters() if tensor.ndim > 1}
    inner, small = list(sizes)[1:-1], _SMALL_SHARE * sum(sizes.values())
    constrain(network, {name: weight_set for name, size in sizes.items() if name in inner or size > small})


def fit_plain(rows: Rows, trainer: Trainer, validated: bool) -> Part:
    """If `validated`, each network keeps out its fold and ends at its best step there. If not, it learns every row."""
    recipe, weighted = trainer.recipe, bool((rows.weights != 1).any())
    architecture, (steps, batch, count) = recipe.architecture(rows.x.shape), recipe.budget(rows.x.shape)
    decay = _WEIGHT_DECAY * (1 if METHODS[recipe.method].decoupled else _COUPLED_DECAY)
    decay = decay if recipe.weight_decay is None else recipe.weight_decay

    def pair(some: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        return some.x, torch.cat([some.y, some.weights[:, None]], 1) if weighted else some.y

    networks, histories = [], []
    for number in range(count):
        seed, own = 1000 * recipe.seed + number, rows.folds == number
        network = new_network(architecture, rows.x, sum(rows.widths), seed).to(trainer.device)
        if weight_set := recipe.weight_set():
            constrain_network(network, weight_set)
        run = trainer.fit(
            f"{'network' if validated else 'member'} {number + 1} of {count}",
            network,
            pair(rows[~own] if validated else rows),
            (weighted_loss if weighted else target_loss)(rows.targets),
            val=pair(rows[own]) if validated and own.any() else None,
            optimizer=lambda model: make_optimizer(recipe.method, model, recipe.lr, decay),
            steps=steps,
            batch_size=batch,
            seed=seed,
        )
        if run.stop_reason == "stalled":
            raise InputError(run.explanation)
        networks.append(network)
        histories.append(run.history)
    return Part("plain", [architecture] * count, networks, rows.out_of_fold(networks * validated), histories)
