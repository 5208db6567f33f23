import math
from statistics import median
from types import SimpleNamespace

import pytest
import torch
from problems import assert_same, flat, mlp, regression, train

import pontryagin as pt
from pontryagin.comparison.contest import Contest, Result
from pontryagin.comparison.tuning import tune_rate
from pontryagin.tabular.scores import target_loss
from pontryagin.training.methods import make_optimizer


@pytest.mark.parametrize("best", [1e-4, 0.01, 2.0])
def test_the_search_ends_inside_its_grid_near_the_best_rate(best):
    tuning = tune_rate(
        lambda rate: math.nan if rate > 5 * best else math.log(rate / best) ** 2, 0.01, trials=3, most=12
    )
    assert not tuning.at_edge
    assert best / 2 < tuning.best < 2 * best


def test_budgets_are_interpolated_on_log_scales(monkeypatch):
    monkeypatch.setattr(Contest, "run", lambda self, method, lr, steps, seed: Result(0, steps**-2, None))
    contest = Contest(None, None, "mse", None)
    for guess in (3, 500):
        assert contest.steps_to(1e-4, "adam", 1, 0, guess, 1000) == pytest.approx(100)
    assert contest.steps_to(1e-4, "adam", 1, 0, 3, 99) == math.inf


def test_methods_get_the_same_start_and_batches_and_the_model_is_left_alone():
    model, data, val, test = mlp(), regression(256), regression(seed=1), regression(seed=2)
    methods, state = ["gradient-msa", "nesterov", "fast-emsa"], torch.get_rng_state()
    found = pt.compare(model, data, val=val, test=test, methods=methods, steps=20, trials=3, seeds=2, target=0.3)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(model, mlp(), 0)
    assert found["gradient-msa"].test == found["nesterov"].test  # They are one algorithm.
    assert found["nesterov"].test != found["nesterov"].val
    assert found["nesterov"].test[0] != found["nesterov"].test[1]
    assert median(found["fast-emsa"].test) < median(found["nesterov"].test)
    assert all(math.isfinite(seconds) for seconds in found["fast-emsa"].seconds_to_target)
    assert str(found).splitlines()[1].split()[0] == "fast-emsa"

    alone = pt.fit(model, data, val=val, optimizer=pt.FastEMSA(model, found["fast-emsa"].lr), steps=20, val_every=1)
    assert alone.best_val == found["fast-emsa"].val[0]


@pytest.mark.usefixtures("float64")
def test_lbfgs_with_weight_decay_finds_the_ridge_solution_and_spares_the_bias():
    (x, y), model = regression(), torch.nn.Linear(4, 1)
    pt.fit(model, (x, y + 3), optimizer=make_optimizer("lbfgs", model, weight_decay=2), steps=3)
    rows = torch.cat([x, torch.ones(len(x), 1)], 1)
    ridge = torch.linalg.solve(rows.T @ rows / len(x) + torch.eye(5) * (torch.arange(5) < 4), rows.T @ (y + 3) / len(x))
    torch.testing.assert_close(flat(model), ridge.flatten(), rtol=0, atol=1e-6)


def test_muon_is_torchs_muon_beside_adamw():
    ours, theirs = mlp(), mlp()
    train(ours, make_optimizer("muon", ours, 0.01), *regression(), 10)
    hidden = [layer.weight for layer in theirs[:-1:2]]
    muon = torch.optim.Muon(hidden, 0.01, 0, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.Adam([p for p in theirs.parameters() if p not in set(hidden)], 0.01)
    for _ in range(10):
        muon.zero_grad()
        train(theirs, adam, *regression(), 1)
        muon.step()
    assert (flat(ours) - flat(theirs)).norm() < 0.05 * (flat(ours) - flat(mlp())).norm()  # Theirs rounds to bfloat16.


def test_muon_trains_convolutions_in_either_layout():
    x, ends = torch.randn(16, 2, 4, 4), []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        model = pt.resnet_conv(2, 1, 3, 1, size=4).to(memory_format=layout)
        start = model[1][0].weight.clone()
        pt.fit(model, (x, x.mean((1, 2, 3))), optimizer="muon", steps=5)
        assert not torch.equal(model[1][0].weight, start)
        ends.append(model)
    assert_same(*ends, 1e-3)


def test_a_test_label_that_training_never_saw_is_left_out_of_a_tables_loss():
    output, labels = torch.randn(4, 3), torch.tensor([0, -2, 2, 1])
    loss = target_loss([SimpleNamespace(classes=["a", "b", "c"], width=3)])(output, labels[:, None].float())
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(output, labels, ignore_index=-2))
