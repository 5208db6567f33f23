import numpy as np
import pytest
import scipy.optimize
import torch
from problems import flat
from torch import nn

import pontryagin as pt
from pontryagin.maximisers.margin import widest_margin


def test_a_residual_stage_and_its_plain_twin():
    branch, x = nn.Linear(3, 3), torch.randn(5, 3)
    torch.testing.assert_close(pt.Residual(branch, step=0.25)(x), x + 0.25 * branch(x))
    torch.testing.assert_close(pt.Residual(branch, skip=False)(x), branch(x))
    with pytest.raises(ValueError, match="keep its input's shape"):
        pt.Residual(nn.Linear(3, 1))(x)


@pytest.mark.parametrize("size", [(28, 28), (9, 14), (1, 2)])
def test_ready_networks(size):
    assert pt.resnet_conv(3, 5, 4, 2, size=size)(torch.randn(2, 3, *size)).shape == (2, 5)
    assert pt.resnet_mlp(size[0], 5, 4, 2, skip=False)(torch.randn(2, size[0])).shape == (2, 5)


def test_initialise():
    model = nn.Sequential(nn.Linear(200, 200), nn.LayerNorm(200))
    assert pt.initialise(model, "normal", 0.3, 0.2)[0].weight.std().item() == pytest.approx(0.3, rel=0.02)
    assert (model[0].bias == 0.2).all()
    assert pt.initialise(model, "uniform", 0.3)[0].weight.abs().max().item() == pytest.approx(0.3, rel=0.01)
    assert not flat(pt.initialise(model, "zeros")[0]).any()
    assert model[1].weight.all()


@pytest.mark.parametrize("seed", range(6))
def test_the_perceptron_follows_the_rule_and_keeps_within_its_bound(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(300, 2 + seed))
    side = x @ rng.normal(size=2 + seed) + 0.5
    x, y = x[abs(side) > 0.2], np.where(side > 0, 7, 3)[abs(side) > 0.2]
    perceptron = pt.Perceptron().fit(x, y)

    signed = np.c_[x, np.ones(len(x))] * np.sign(y - 5)[:, None]
    weight, mistakes = np.zeros(signed.shape[1]), 0
    while (signed @ weight <= 0).any():
        for row in signed:
            if row @ weight <= 0:
                weight, mistakes = weight + row, mistakes + 1
    apart = scipy.optimize.LinearConstraint(signed, lb=1)
    widest = scipy.optimize.minimize(lambda w: w @ w, weight, jac=lambda w: 2 * w, constraints=apart, method="SLSQP")

    assert perceptron.converged
    assert perceptron.mistakes == mistakes <= perceptron.mistake_bound
    assert perceptron.mistake_bound == pytest.approx((signed**2).sum(1).max() * widest.fun, rel=1e-4)
    assert perceptron.predict(x).tolist() == y.tolist()


def test_the_perceptron_stops_on_data_that_no_plane_separates():
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0, 1, 1, 0])
    run = pt.fit(perceptron := pt.Perceptron(), (x, y))
    assert (run.stop_reason, perceptron.converged, perceptron.mistake_bound) == ("not separable", False, float("inf"))
    assert widest_margin(torch.randn(2000, 20)) == 0
    with pytest.raises(ValueError, match="two classes"):
        pt.Perceptron().fit(x, torch.arange(4))
