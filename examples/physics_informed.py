"""Solve u'' = −(2π)² sin 2πx with u(±1) = 0. The loss holds input derivatives; the optimizer needs no telling."""

import math

import torch
from torch import nn

import pontryagin as pt


def solve(make_optimizer, steps=600):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = make_optimizer(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    x, ends = torch.linspace(-1, 1, 256)[:, None].requires_grad_(), torch.tensor([[-1.0], [1.0]])
    exact = torch.sin(2 * math.pi * x).detach()
    for _ in range(steps):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        loss = (bend + 4 * math.pi**2 * exact).square().mean() + 10 * model(ends).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return ((model(x) - exact).norm() / exact.norm()).item()


if __name__ == "__main__":
    print(f"Relative error with FastEMSA: {solve(pt.FastEMSA):.1e}")
    print(f"Relative error with Adam:     {solve(lambda model: torch.optim.Adam(model.parameters(), 0.02)):.1e}")
