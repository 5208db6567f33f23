import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same, flat, mlp, regression, train
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pontryagin as pt
from pontryagin.control.losses import resolve_loss
from pontryagin.training.methods import METHODS


@pytest.mark.parametrize("form", ["tensors", "arrays", "flat targets", "loader", "dataset"])
def test_every_form_of_data(form):
    (x, y), model = regression(256), mlp()
    data = {
        "tensors": (x, y),
        "arrays": (x.double().numpy(), y.double().numpy()),
        "flat targets": (x, y[:, 0]),
        "loader": DataLoader(TensorDataset(x, y), 128, shuffle=True),
        "dataset": TensorDataset(x, y),
    }[form]
    run = pt.fit(model, data, val=data, epochs=50)
    assert (run.stop_reason, run.steps) == ("epochs", 100)
    assert run.best_val == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-4)
    assert run.best_val < 0.01


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"msa"}))
def test_every_method_trains(method):
    if method == "soap":
        pytest.importorskip("pytorch_optimizer")
    run = pt.fit(mlp(), regression(), optimizer=method, steps=8 if method in ("emsa", "lbfgs") else 60)
    assert run.history["loss"][-1] < 0.8 * run.history["loss"][0]


def test_fit_is_the_plain_loop_with_a_warm_up_and_decay():
    (x, y), ours, plain = regression(), mlp(), mlp()
    optimizer = torch.optim.Adam(ours.parameters(), 0.01)
    run = pt.fit(ours, (x, y), optimizer=optimizer, steps=100)
    reference = torch.optim.Adam(plain.parameters(), 0.01)
    rates = torch.optim.lr_scheduler.LambdaLR(reference, lambda i: min((i + 0.5) / 5, 1, (99.5 - i) / 70))
    assert run.history["loss"] == pytest.approx(train(plain, reference, x, y, 100, scheduler=rates), rel=1e-4)
    assert optimizer.param_groups[0]["lr"] == 0.01


def test_an_epoch_sees_each_row_once():
    seen = []

    def loss(output, target):
        seen.extend(target.flatten().tolist())
        return output.sum()

    pt.fit(nn.Linear(1, 1), (torch.zeros(23, 1), torch.arange(23.0)), loss, epochs=2, batch_size=5)
    assert sorted(seen[:23]) == sorted(seen[23:]) == list(range(23))
    assert seen[:23] != seen[23:]


def test_losses_never_broadcast():
    output, target, classes = torch.randn(5, 1), torch.randn(5), torch.tensor([0, 2, 1, 1, 0])
    for loss in ("mse", lambda a, b: (a - b).square().mean()):
        assert resolve_loss(loss)(output, target) == pytest.approx((output[:, 0] - target).square().mean())
    with pytest.raises(ValueError, match="must match"):
        resolve_loss("mse")(torch.randn(5, 5), target)
    logits = torch.randn(5, 3)
    assert resolve_loss("cross_entropy")(logits, classes[:, None].float()) == F.cross_entropy(logits, classes)
    each = F.binary_cross_entropy_with_logits(logits, F.one_hot(classes).float())
    assert resolve_loss("binary_cross_entropy")(logits, classes) == each
    with pytest.raises(ValueError, match="binary_cross_entropy"):
        resolve_loss("cross_entropy")(output, classes)


def test_class_probabilities_for_text_and_for_images():
    logits, classes, loss = torch.randn(2, 3, 5), torch.randint(3, (2, 5)), resolve_loss("cross_entropy")
    for output, target in ((logits, F.one_hot(classes, 3).mT), (logits.mT, F.one_hot(classes, 3))):
        assert loss(output, target) == pytest.approx(F.cross_entropy(logits, classes))


def test_a_validation_function_sees_evaluation_mode_and_training_goes_on_in_its_own():
    model, modes = mlp(), []
    model.register_forward_hook(lambda module, *_: modes.append(module.training))
    pt.fit(model, regression(), val=lambda model: model(torch.zeros(4)).item() + (not model.eval()), steps=2)
    assert modes == [False, True, False, True, False]


def test_stop_rules():
    data, noise = regression(), (regression()[0], torch.randn(128, 1))
    reached = pt.fit(mlp(), data, val=data, target=0.05, val_every=1)
    assert reached.stop_reason == "target"
    assert reached.history["val"][-1] <= 0.05 < min(reached.history["val"][:-1])
    tired = pt.fit(model := mlp(), data, val=noise, patience=3, val_every=5)
    assert (tired.stop_reason, tired.steps) == ("patience", tired.best_step + 15)
    assert F.mse_loss(model(noise[0]), noise[1]).item() == pytest.approx(tired.best_val)
    assert pt.fit(nn.Linear(4, 1), data, tolerance=1e-3).stop_reason == "converged"


def test_a_budget_of_seconds_is_scheduled_by_the_clock(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("pontryagin.training.loop.time.perf_counter", lambda: next(ticks) / 100)
    run = pt.fit(mlp(), regression(), max_seconds=3, progress=False)
    assert run.stop_reason == "max_seconds"
    assert max(run.history["lr"][0], run.history["lr"][-1]) < max(run.history["lr"]) / 10


def interrupt_at(call):
    calls = itertools.count(1)

    def loss(output, target):
        if output.requires_grad and next(calls) == call:
            raise KeyboardInterrupt
        return F.mse_loss(output, target)

    return loss


def test_ctrl_c_keeps_the_best_weights():
    (x, y), model = regression(), mlp()
    run = pt.fit(model, (x, y), interrupt_at(60), val=(x, y / 3), steps=200, val_every=2)
    assert (run.stop_reason, run.steps) == ("interrupted", 59)
    assert run.best_step < 50
    assert F.mse_loss(model(x), y / 3).item() == pytest.approx(min(filter(None, run.history["val"])))


@pytest.mark.parametrize("method", ["fast-emsa", "adamw", "muon", "emsa"])
def test_a_checkpoint_carries_on_bit_for_bit(method, tmp_path):
    def fit(loss, **options):
        model = nn.Sequential(mlp(outputs=8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
        return model, pt.fit(
            model, regression(), loss, val=regression(seed=1), optimizer=method, batch_size=50, **options
        )

    whole, unbroken = fit("mse", steps=12)
    fit(interrupt_at(9), steps=12, checkpoint=tmp_path / "c", checkpoint_seconds=0)
    resumed, run = fit("mse", steps=12, checkpoint=tmp_path / "c")
    assert_same(whole, resumed, 0)
    assert run.history["loss"] == unbroken.history["loss"]
    with pytest.raises(ValueError, match="another method, budget"):
        fit("mse", steps=13, checkpoint=tmp_path / "c")
    with pytest.raises(ValueError, match="data"):
        pt.fit(whole, regression(seed=2), optimizer=method, batch_size=50, steps=12, checkpoint=tmp_path / "c")


@pytest.mark.parametrize("make", [pt.MSA, lambda model: torch.optim.SGD(model.parameters(), 100)])
def test_a_run_that_diverges_stops_and_says_so(make):
    model = pt.resnet_mlp(4, 1, 4, 3)
    with pytest.warns(UserWarning, match="diverged"):
        run = pt.fit(model, regression(), optimizer=make, steps=200)
    assert run.stop_reason == "diverged"
    assert run.steps < 50
    assert flat(model).isfinite().all()


def test_emsa_descends_where_msa_diverged_and_its_history_shows_how(tmp_path):
    run = pt.fit(pt.resnet_mlp(4, 1, 4, 3), regression(), optimizer="emsa", steps=10)
    assert run.history["loss"][-1] < run.history["loss"][0] / 2
    assert all(min(run.history[key]) > 0 for key in ("rho", "gain", "state_error", "costate_error"))
    assert len(run.history["rejected_steps"]) == 10
    assert {"Loss", "ρ", "Feasibility errors"} <= {axes.get_title() for axes in run.plot(tmp_path / "c.png").axes}
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_a_scheduler_through_fit():
    optimizer = pt.GradientMSA(model := mlp(), momentum=0.5)
    pt.fit(model, regression(), optimizer=optimizer, schedule=pt.MomentumRamp(optimizer, 10, end=0.9), steps=5)
    assert optimizer.param_groups[0]["momentum"] == pytest.approx(0.7)


def test_bad_arguments():
    x, y = regression()
    for data, options, message in [
        ((x, y[:5]), {}, "same, non-zero number of rows"),
        ((x * math.nan, y), {}, "x holds NaN"),
        ((x, y), {"steps": 0}, "steps must be above 0"),
        ((x, y), {"patience": 2}, "give val="),
        ((x, y), {"loss": "l3"}, "Unknown loss"),
        ((x, y), {"optimizer": "adom"}, "Unknown method"),
        ((x, y), {"optimizer": pt.FastEMSA(mlp())}, "none of this model's"),
        (iter([(x, y)]), {}, "not an iterator"),
        ((x, ["a"] * len(x)), {}, "must hold numbers"),
        ((x, y + 2), {"loss": "binary_cross_entropy"}, "from 0 to 1"),
        ([], {}, "no batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            pt.fit(mlp(), data, **options)
