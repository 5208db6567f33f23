"""The models and optimizers whose stored forms are pinned in `released/`."""

from pathlib import Path

import torch
from torch import nn

import pontryagin as pt

RELEASED = Path(__file__).with_name("released")
SETS = {"2": pt.Binary(), "4": pt.Ternary(0.5), "6": pt.Sparse(0.5), "8": pt.Box(-0.2, 0.4)}


def dense():
    return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 1))


class Mixed(nn.Module):
    """An embedding, a grouped convolution, a norm, a blocked layer, a matrix that no module applies, and a scalar."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(2, 6), nn.Conv1d(2, 4, 2, groups=2), nn.LayerNorm(6)
        self.wide, self.narrow = nn.Linear(4, 33), nn.Linear(132, 33, bias=False)
        self.bare, self.gain = nn.Parameter(torch.randn(33, 1) / 6), nn.Parameter(torch.tensor(1.0))
        self.mix = nn.Linear(6, 4)

    def forward(self, x):
        x = self.conv(x.view(-1, 2, 2))[..., 0] + self.mix(self.norm(self.embed((x[:, 0] > 0).long())))
        return self.gain * self.narrow(self.wide(x).tanh().repeat(1, 4)).tanh() @ self.bare


def hidden_layers():
    hidden = [part for _ in range(4) for part in (nn.Linear(12, 12), nn.Tanh())]
    return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), *hidden, nn.Linear(12, 1))


METHODS = {
    "fast-emsa": (dense, pt.FastEMSA),
    "fast-emsa-mixed": (Mixed, lambda model: pt.FastEMSA(model, weight_decay=0.01)),
    "fast-emsa-constrained": (lambda: pt.constrain(hidden_layers(), SETS), pt.FastEMSA),
    "fast-emsa-constrained-4": (lambda: pt.constrain(hidden_layers(), SETS), pt.FastEMSA),
    "fast-emsa-5": (Mixed, pt.FastEMSA),
    "emsa": (dense, pt.EMSA),
    "msa": (
        dense,
        lambda model: pt.MSA(model, lr=0.05, regularizer=lambda named: sum(p.square().sum() for p in named.values())),
    ),
    "gradient-msa": (dense, lambda model: pt.GradientMSA(model, 0.05, momentum=0.9, weight_decay=1e-4)),
}
