"""What keeps whitened moves from growing weights faster than a network can bear."""

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, flat, mlp, regression, train
from torch import nn

import pontryagin as pt
from pontryagin.optim.restraint import restraint


def error_after_fit(model, x, y, steps, batch_size, **options):
    """On the last 400 rows, which are held out, as a share of the targets' variance."""
    pt.fit(model, (x[:-400], y[:-400]), steps=steps, batch_size=batch_size, progress=False, **options)
    return (F.mse_loss(model(x[-400:]), y[-400:]) / y.var()).item()


@pytest.mark.parametrize("seed", [0, 1])
def test_a_transformer_that_normalises_after_each_block_does_not_collapse(seed):
    torch.manual_seed(seed)
    blocks = [nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(3)]
    model, points = nn.Sequential(nn.Linear(3, 32), *blocks, nn.Linear(32, 1)), regression(2000, 24)[0].view(-1, 8, 3)
    potential = (torch.cdist(points, points) + 0.5).reciprocal().sum(2, keepdim=True)
    assert error_after_fit(model, points, (potential - potential.mean()) / potential.std(), 150, 32) < 0.08


def largest_relative_move(layer, model):
    """Over the first steps, which are all sampled, in units of the longest radius that the progress allows."""
    (x, y), optimizer, moves = regression(), pt.FastEMSA(model), []
    for _ in range(10):
        before = torch.cat([layer.weight, layer.bias[:, None]], 1)
        train(model, optimizer, x, y, 1)
        move = torch.cat([layer.weight, layer.bias[:, None]], 1) - before
        moves.append((move.norm() / before.norm()).item() * optimizer._control.progress**0.25 / 0.04)
    return max(moves)


def test_a_layer_whose_inputs_fill_few_directions_moves_little_beside_its_weights(monkeypatch):
    model = mlp(width=64)
    assert 0.4 < largest_relative_move(model[4], model) < 1.2  # 0.8, and a little where the reach is above 1
    monkeypatch.setattr("pontryagin.optim.restraint._LEAST_SHARE", 1)
    model = mlp(width=64)
    assert largest_relative_move(model[4], model) > 3


def test_a_branch_that_starts_at_zero_is_free_to_grow():
    first, branch, head = nn.Linear(4, 48).requires_grad_(False), nn.Linear(48, 48), nn.Linear(48, 1)
    for parameter in branch.parameters():
        nn.init.zeros_(parameter)
    model = nn.Sequential(first, nn.Tanh(), Wired(lambda self, x: x + self.branch(x), branch=branch), nn.Tanh(), head)
    train(model, pt.FastEMSA(model), *regression(), 15)
    assert branch.weight.norm(dim=1).mean() > 0.08


def test_a_head_leaves_small_states_for_the_layers_before_it_to_grow(monkeypatch):
    def error():
        torch.manual_seed(0)
        x = regression(2000, 16)[0].view(-1, 8, 2)
        y = (x[..., 0].cumsum(1).tanh() * x[..., 1])[..., None] * 3
        parts = {"cell": nn.GRU(2, 64, batch_first=True), "head": nn.Linear(64, 1)}
        return error_after_fit(Wired(lambda self, x: self.head(self.cell(x)[0]), **parts), x, y, 120, 32)

    held_back = error()
    monkeypatch.setattr("pontryagin.optim.reach._USUAL_HEAD_INPUT", 0)
    assert held_back < 0.8 * error()


@pytest.mark.parametrize("bound", [nn.Softmax(1), Wired(lambda _, x: x.tanh() / 300)])
def test_a_head_makes_up_for_small_inputs_that_cannot_grow(bound):
    model = nn.Sequential(mlp(outputs=64, width=32), bound, nn.Linear(64, 1, bias=False))
    assert error_after_fit(model, *regression(2000), 200, 128) < 1e-3


def test_a_body_that_is_frozen_by_its_rate_does_not_hold_the_head_back():
    def probed(freeze):
        model = mlp(width=64)
        model[:-1].requires_grad_(not freeze)
        groups = [{"params": model[-1].parameters()}, {"params": model[:-1].parameters(), "lr": 0}]
        return train(model, pt.FastEMSA(model, params=groups), *regression(), 150)[-1]

    assert probed(freeze=False) < 1.3 * probed(freeze=True)


def test_a_sampling_at_a_rate_of_zero_still_limits_the_steps_after_it():
    def next_move(lr):
        model, (x, y) = mlp(width=64), regression()
        optimizer = pt.FastEMSA(model)
        train(model, optimizer, x, y, 13)
        assert optimizer._control.sampling
        for optimizer.param_groups[0]["lr"] in (lr, 0.04):
            before = flat(model[:-1])
            train(model, optimizer, x, y, 1)
        return flat(model[:-1]) - before

    torch.testing.assert_close(next_move(0), next_move(1e-12))


def test_a_precise_fit_is_free_to_make_large_moves():
    one = torch.ones(1, 1, 1)
    shares = [restraint(5 * 64 * one, 64 * one, one, (64 * one, 64 * one), progress).item() for progress in (1, 0.01)]
    assert shares == pytest.approx([0.8 / 5, 1])


def sine_networks_error():
    model = mlp(2, width=64, activation=lambda: Wired(lambda _, x: torch.sin(30 * x)))
    for layer in model[::2]:
        nn.init.uniform_(layer.weight, -(bound := 0.5 if layer is model[0] else (6 / 64) ** 0.5 / 30), bound)
    x = regression(3000, 2)[0]
    y = torch.sin(14 * x[:, :1] * x[:, 1:])
    return error_after_fit(model, x, y, 250, 256, optimizer=lambda model: pt.FastEMSA(model.parameters()))


def test_a_sine_network_trains_on_moments_from_gradients_alone_if_they_are_well_damped(monkeypatch):
    damped = sine_networks_error()
    monkeypatch.setattr("pontryagin.optim.stack_factors._MOST_ROUGHNESS", 1)
    assert damped < min(0.01, 0.8 * sine_networks_error())
