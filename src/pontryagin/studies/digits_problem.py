"""Deep networks on scikit-learn's 8×8 digits (Alpaydin and Kaynak, UCI), which need no download."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from pontryagin.models.residual import Residual

Pair = tuple[Tensor, Tensor]


def digits() -> tuple[Pair, Pair]:
    """1,280 rows to train on, and 517 held out."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    train, test = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).tensor_split([1280])
    x = (x.float() - 5) / 6
    return (x[train], y[train]), (x[test], y[test])


def deep_network(
    depth: int, skip: bool, inputs: int = 64, outputs: int = 10, width: int = 32, step: float = 0.25
) -> nn.Sequential:
    """Blocks of BatchNorm, ReLU and a dense layer, with He's initialisation."""
    layers = [nn.Linear(width, width) for _ in range(depth)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    blocks = [Residual(nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), layer), step, skip) for layer in layers]
    return nn.Sequential(nn.Linear(inputs, width), *blocks, nn.Linear(width, outputs))


def error_rate(output: Tensor, target: Tensor) -> Tensor:
    return (output.argmax(1) != target).float().mean()
