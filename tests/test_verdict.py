"""How `fit` says that a run stalled or diverged, and that it never says so of a sound one."""

import math

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, flat, mlp, regression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pontryagin as pt

pytestmark = pytest.mark.filterwarnings("error")


def adam(lr):
    return lambda model: torch.optim.Adam(model.parameters(), lr, fused=True)


def sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def dead(outputs=1):
    model = mlp(outputs=outputs, activation=nn.ReLU)
    nn.init.constant_(model[2].bias, -100)
    return model


def complaint(model, data, *loss, reason, steps=100, **options):
    with pytest.warns(UserWarning, match=reason) as warned:
        run = pt.fit(model, data, *loss, steps=steps, **options)
    assert (run.stop_reason, run.explanation) == (reason, str(warned[0].message))
    return run


def test_a_stall_is_named_with_its_cause_and_does_not_end_the_run():
    x, y = regression(256)
    for model, inputs, optimizer, cause in [
        (dead(), x, adam(0.01), "same for every input"),
        (pt.initialise(mlp(), "zeros"), x, sgd(0.1), "same for every input"),
        (mlp(), 1e3 * x + 1e5, sgd(0.01), "Standardise"),
        (mlp(), x, sgd(1e-7), "Raise lr"),
        (mlp(), x, sgd(0), "rate was 0"),
    ]:
        run = complaint(model, (inputs, y), optimizer=optimizer, reason="stalled")
        assert run.steps == 100
        assert cause in run.explanation


def test_a_classifier_stalls_on_a_loader_sorted_by_class():
    x = regression(1200)[0].sort(0).values
    loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 32)
    complaint(dead(2), loader, "cross_entropy", optimizer=sgd(0.01), steps=152, reason="stalled")


def test_a_run_that_learnt_and_collapsed_is_told_to_lower_the_rate():
    model, steps = mlp(activation=nn.ReLU), iter(range(10**6))

    def loss(output, target):
        if next(steps) == 20:
            model[2].bias.data.fill_(-100)
        return F.mse_loss(output, target)

    run = complaint(model, regression(), loss, optimizer=adam(0.03), reason="stalled")
    assert "did better earlier" in run.explanation


def test_a_loss_that_only_comes_back_down_as_the_rate_decays_has_stalled():
    def thrown(output, target):
        return F.mse_loss(output, target) + next(excess, 0)

    excess = iter([0, *(8 * 0.975**step for step in range(99))])
    assert "too long" in complaint(dead(), regression(), thrown, optimizer=sgd(0.1), reason="stalled").explanation


def test_a_plateau_is_not_called_converged():
    assert complaint(dead(), regression(), optimizer=sgd(0.3), tolerance=1e-3, reason="stalled").steps < 100


def test_runs_that_have_converged_are_not_called_stalled():
    x, y = regression(256)
    pt.fit(trained := mlp(), (x, y), optimizer=adam(0.03), steps=100)
    bowl = torch.cat([x, -x])
    for model, data, loss, optimizer in [
        (trained, (x, y), "mse", sgd(1e-6)),
        (mlp(), (x, torch.randn(256)), "mse", sgd(0.1)),  # There is nothing to learn.
        (dead(), (x.repeat(2, 1), torch.randn(256).repeat(2)), "mse", sgd(0.1)),  # Nor does a copy predict its twin.
        (mlp(), (x, torch.full((256,), 3.0)), "mse", sgd(0.1)),  # The constant is right.
        (nn.Linear(4, 1), (bowl, bowl[:, 0] ** 2), "mse", sgd(0.3)),  # It is the best of all lines.
        (mlp(), (x, x), lambda output, _: output.square().mean() + 1, sgd(0.1)),  # The targets are a stand-in.
        (mlp(), (x, y), lambda output, target: F.mse_loss(output, target) - 5, sgd(0.1)),
    ]:
        run = pt.fit(model, data, loss, optimizer=optimizer, steps=100)
        assert (run.stop_reason, run.explanation) == ("steps", "")


def test_a_slow_start_and_a_short_budget_are_not_stalls():
    def late(spent):
        return float(spent > 0.7)

    assert pt.fit(mlp(), regression(), optimizer=adam(0.03), schedule=late, steps=100).stop_reason == "steps"
    assert pt.fit(mlp(), regression(), optimizer=sgd(1e-4), steps=5).stop_reason == "steps"


def test_judging_a_run_changes_nothing_and_cannot_fail():
    def picky(output, target):
        assert len(output) == 128
        return F.mse_loss(output, target)

    data, model = regression(256), mlp()
    assert pt.fit(model, data, picky, optimizer=sgd(0), steps=100).stop_reason == "steps"
    random = torch.get_rng_state()
    complaint(model, TensorDataset(*data), optimizer=sgd(0), reason="stalled")
    assert_same(model, mlp(), 0)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_divergence_is_put_down_to_the_data_only_when_the_data_did_it():
    x, y = regression()
    spoilt = complaint(mlp(), [(x, y)] * 4 + [(x, y * math.nan)], optimizer=adam(0.01), reason="diverged")
    assert "batch of step 5 holds NaN" in spoilt.explanation
    gaps = [(x.index_fill(1, torch.tensor(2), math.nan), y)]
    filling = Wired(lambda self, x: self.net(x.nan_to_num()), net=mlp())
    for model, data in ((mlp(), (x, y)), (filling, gaps)):
        run = complaint(model, data, optimizer=sgd(1e6), reason="diverged")
        assert "steps were too long" in run.explanation
        assert flat(model).isfinite().all()
    rooted = complaint(mlp(), (x, y), lambda out, _: (out - 9).sqrt().mean(), optimizer=sgd(0.1), reason="diverged")
    assert "before the first step" in rooted.explanation


def test_a_loss_that_blows_up_but_stays_finite_has_diverged():
    (x, y), model = regression(), mlp()
    before = F.mse_loss(model(x), y)
    complaint(model, (x, y), optimizer=adam(100), schedule="constant", reason="diverged")
    assert F.mse_loss(model(x), y) < 10 * before
