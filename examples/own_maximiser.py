"""Train weights that have no useful derivative, by giving E-MSA a maximiser that only compares values of H̃."""

import torch
from torch import nn

import pontryagin as pt


class WholeNumbers(nn.Linear):
    """Rounds its weights, so their gradient is zero and no gradient method moves them."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.round())


def coordinate_search(hamiltonian, start):
    """Try each weight one up and one down, and keep what raises H̃. Each row of `start` is a stage."""
    best, highest = start, hamiltonian(start)
    for change in torch.cat([torch.eye(start.shape[1]), -torch.eye(start.shape[1])]):
        gain = hamiltonian(best + change)
        best, highest = torch.where((gain > highest)[:, None], best + change, best), torch.maximum(gain, highest)
    return best


def recover(planted):
    x = torch.randn(500, planted.shape[1])
    model = nn.Sequential(WholeNumbers(planted.shape[1], len(planted), bias=False))
    nn.init.zeros_(model[0].weight)
    pt.fit(model, (x, x @ planted.T), optimizer=pt.EMSA(model, maximiser=coordinate_search), steps=40, batch_size=500)
    return model[0].weight.detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    planted = torch.randint(-3, 4, (3, 6)).float()
    print(f"Recovered {(recover(planted) == planted).sum()} of {planted.numel()} planted weights.")
