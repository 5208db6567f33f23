"""Small problems and loops that the tests share."""

import torch
import torch.nn.functional as F
from torch import nn

import pontryagin as pt


def regression(rows=128, inputs=4, seed=0):
    x = torch.rand(rows, inputs, generator=torch.Generator().manual_seed(seed), device="cpu") * 2 - 1
    x = x.to(torch.get_default_device())
    return x, torch.sin(2 * x[:, :1] + x[:, 1:2]) + x[:, -1:] * x[:, :1]


def mlp(inputs=4, outputs=1, width=16, activation=nn.Tanh, seed=0):
    torch.manual_seed(seed)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), activation())]
    return nn.Sequential(nn.Linear(inputs, width), activation(), *hidden, nn.Linear(width, outputs))


def train(model, optimizer, x, y, steps, loss=F.mse_loss, scheduler=None):
    """An ordinary loop on one batch. Returns the loss before each step."""
    losses = []

    def closure():
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        return value

    for _ in range(steps):
        losses.append(optimizer.step(closure).item())
        if scheduler is not None:
            scheduler.step()
    return losses


def noisy_classifier(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 10))


def noisy_batches(count, rows=16, seed=0):
    """Fresh rows for `noisy_classifier`, whose labels are drawn with the first ten inputs as scores."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count * rows, 40, generator=generator, device="cpu")
    y = torch.multinomial(x[:, :10].mul(2).softmax(1), 1, generator=generator)[:, 0]
    return list(zip(x.split(rows), y.split(rows), strict=True))


def train_on(model, optimizer, batches):
    return [train(model, optimizer, x, y, 1, F.cross_entropy)[0] for x, y in batches]


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_same(first, second, tolerance=1e-7):
    torch.testing.assert_close(flat(first), flat(second), rtol=0, atol=tolerance)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def rules(optimizer):
    return {entry.name: entry.rule for entry in optimizer.plan()}


class FourBit(pt.WeightSet):
    def nearest(self, wanted):
        return wanted.round().clamp(-8, 7)


class Wired(nn.Module):
    """A model from named parts and a function (self, x)."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)
