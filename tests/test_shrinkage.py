"""Hidden layers lose what noise has added to them."""

import pytest
import torch
import torch.nn.functional as F
from problems import mlp, regression, train
from torch import nn

import pontryagin as pt
from pontryagin.optim.shrinkage import shrinkage


@pytest.mark.parametrize("momentum", [0.85, 0.95])
def test_it_takes_back_what_a_random_walk_adds(momentum):
    torch.manual_seed(0)
    radius, moves, inputs = 0.002, 1000, torch.tensor(200.0)
    free, shrunk, velocity = (start := torch.randn(1, 50, 200)).clone(), start.clone(), torch.zeros_like(start)
    for step in range(moves):
        move = velocity.mul_(momentum).add_(torch.randn_like(start)) * (1 - momentum**2) ** 0.5
        if step % 5 == 0:
            shrunk *= 1 - radius * shrinkage(move.norm(), shrunk.norm(), 0, inputs, radius, momentum, progress=0)
        free += radius * move
        shrunk += radius * move
    assert abs(shrunk.norm() - start.norm()) < 0.15 * (free.norm() - start.norm())


def idle_part(layer):
    """What the weights do with the difference between the first two inputs, which are always equal."""
    return (layer.weight[:, 0] - layer.weight[:, 1]).norm().item()


def kept_of_idle_part(model, layer, loss, steps=150):
    x, y = regression(inputs=4)
    x[:, 1], before = x[:, 0], idle_part(layer)
    x.requires_grad_()
    train(model, pt.FastEMSA(model), x, y, steps, lambda output, y: loss(output, y, x))
    return idle_part(layer) / before


def plain(output, y, x):
    return F.mse_loss(output, y)


def with_slope(output, y, x):
    return F.mse_loss(torch.autograd.grad(output.sum(), x, create_graph=True)[0][:, 3:], y)


def test_a_hidden_layer_fades_in_a_direction_that_no_row_has():
    model = mlp()
    assert kept_of_idle_part(model, model[0], plain) < 0.9


def test_the_head_keeps_such_a_direction():
    model = nn.Linear(4, 1)
    assert kept_of_idle_part(model, model, plain) == pytest.approx(1, abs=1e-3)


def test_nothing_shrinks_under_a_loss_with_derivatives(monkeypatch):
    monkeypatch.setattr("pontryagin.optim.closed_form.shrinkage", lambda *_: pytest.fail("A layer shrank."))
    kept_of_idle_part(model := mlp(), model[0], with_slope, steps=40)


def test_entries_whose_gradient_is_masked_stay_as_they_are():
    model, (x, y) = mlp(), regression()
    mask, before = torch.rand(16, 16) < 0.5, model[2].weight.clone()
    model[2].weight.register_hook(lambda gradient: gradient * mask)
    train(model, pt.FastEMSA(model), x, y, 60)
    assert torch.equal(model[2].weight != before, mask)


def test_a_smooth_fit_with_more_weights_than_rows_does_better_on_new_rows(monkeypatch):
    def error():
        model, (x, y) = mlp(inputs=8, width=48), regression(1200, inputs=8)
        pt.fit(model, (x[:200], y[:200]), steps=400, batch_size=200, progress=False)
        return F.mse_loss(model(x[200:]), y[200:]).item()

    shrunk = error()
    monkeypatch.setattr("pontryagin.optim.closed_form.is_due", lambda _: False)
    assert shrunk < 0.7 * error()


def test_a_layer_stops_shrinking_at_half_its_first_size(monkeypatch):
    def kept():
        """A fit so nearly linear that the layer has no need to grow, under a head that can make up for any scale."""
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1)), regression(inputs=8)[0]
        before = model[0].weight.norm().item()
        train(model, pt.FastEMSA(model, lr=0.2), x, x[:, :1] + x[:, 1:2] ** 2 / 5, 400)
        return model[0].weight.norm().item() / before

    assert kept() > 0.35
    monkeypatch.setattr("pontryagin.optim.shrinkage._LEAST_SIZE", 0)
    assert kept() < 0.3
