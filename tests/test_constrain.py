"""Training within sets: the "Constrained weights" situations, and the loops that they must survive."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from problems import FourBit, Wired, assert_same, flat, mlp, regression, rules, tensors_in, train
from sklearn.datasets import load_digits
from torch import nn

import pontryagin as pt

SETS = [pt.Binary(), pt.Ternary(), pt.Ternary(0.8), pt.Sparse(0.8), pt.Box(-0.1, 0.5), pt.Integer(3), FourBit()]


class UnitRows(pt.WeightSet):
    def nearest(self, wanted):
        return F.normalize(wanted, dim=-1)


def assert_in(weight_set, weight):
    rows = weight.detach().flatten(1)
    assert (rows == 0).sum() >= weight_set.sparsity * rows.numel()
    if isinstance(weight_set, pt.Box):
        assert weight_set.low <= rows.min() and rows.max() <= weight_set.high
    elif isinstance(weight_set, FourBit | pt.Integer):
        assert all(len(row.unique()) <= 2 ** getattr(weight_set, "bits", 4) for row in rows)
    elif not isinstance(weight_set, pt.Sparse):
        at_scale = rows.abs() == rows.abs().amax(1, keepdim=True)
        assert (at_scale & (rows != 0) if isinstance(weight_set, pt.Binary) else at_scale | (rows == 0)).all()


def hidden(weight_set, **options):
    return pt.constrain(mlp(width=32, **options), {"[24]": weight_set})


def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x))
    x, y = (x[order].float() / 8 - 1).view(-1, 1, 8, 8), y[order]
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_weights_are_in_their_set_after_every_step_and_learn(weight_set):
    model, (x, y) = hidden(weight_set), regression()
    free = {name for name, _ in model.named_parameters()} - {"2.weight", "4.weight"}
    # With all else frozen, only the constrained weights can lower the loss.
    for name in free:
        model.get_parameter(name).requires_grad_(False)
    optimizer, losses = pt.FastEMSA(model, weight_decay=0.01), []
    for _ in range(100):
        losses += train(model, optimizer, x, y, 1)
        assert_in(weight_set, model[2].weight)
        assert_in(weight_set, model[4].weight)
    assert losses[-1] < losses[0] / 3
    assert rules(optimizer)["2.weight"] == "within a set"
    assert optimizer.plan().state_bytes == sum(tensor.nbytes for tensor in tensors_in(dict(optimizer.state)))


@pytest.mark.parametrize(("sparsity", "factor"), [(0, 1e-12), (0, 1), (0, 1e3), (0.5, 1e-12), (0.5, 1e-3), (0.5, 1e3)])
def test_a_planted_ternary_matrix_is_recovered(sparsity, factor):
    planted = (torch.rand(16, 32) < 0.4) * torch.randn(16, 32).sign()
    x = torch.randn(256, 32)
    model = pt.constrain(nn.Linear(32, 16, bias=False), {"*": pt.Ternary(sparsity)})
    train(model, pt.FastEMSA(model), x, x @ planted.T, 400, lambda out, y: factor * F.mse_loss(out, y))
    assert torch.equal(model.weight.sign(), planted)
    torch.testing.assert_close(model.weight, planted, rtol=0, atol=0.05)


@pytest.mark.parametrize(("weight_set", "normalised"), [(pt.Binary(), False), (pt.Ternary(0.7), True)], ids=repr)
def test_a_convolutional_network_learns_and_its_saved_score_is_the_reported_one(weight_set, normalised, tmp_path):
    def network():
        norms = (nn.BatchNorm2d(16), nn.BatchNorm1d(10)) if normalised else (nn.Identity(), nn.Identity())
        features = nn.Conv2d(1, 16, 3), norms[0], nn.ReLU(), nn.Conv2d(16, 16, 3, groups=2), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*features, nn.Linear(256, 10), norms[1]).to(memory_format=torch.channels_last)

    def error(output, y):
        return (output.argmax(1) != y).float().mean()

    model, (data, val) = pt.constrain(network(), {"*": weight_set}), digits()
    run = pt.fit(model, data, "cross_entropy", val=val, metric=error, steps=200, val_every=50, progress=False)
    assert run.best_val < 0.06
    assert_in(weight_set, model[3].weight)
    pt.save_packed(model, tmp_path / "model.safetensors")
    loaded = pt.load_packed(network(), tmp_path / "model.safetensors").eval()
    assert error(loaded(val[0]), val[1]).item() == pytest.approx(run.best_val)


def test_the_history_counts_flips_and_zeros():
    model, data = pt.constrain(mlp(width=32), {"2": pt.Ternary(0.8)}), regression()
    optimizer = pt.FastEMSA(model)
    train(model, optimizer, *data, 16)
    before = model[2].weight.sign()
    run = pt.fit(model, data, optimizer=optimizer, steps=1, schedule="constant", progress=False)
    # The layer has moved once in two steps.
    assert 2 * run.history["flip_rate"][-1] == (model[2].weight.sign() != before).float().mean() > 0
    assert run.history["sparsity"][-1] == (model[2].weight == 0).float().mean()
    assert {"Flip rate", "Sparsity"} <= {axes.get_title() for axes in run.plot().axes}


def test_pruned_entries_come_back():
    planted = torch.zeros(10, 100).index_fill_(1, torch.arange(0, 100, 10), 0.3)
    model, x = pt.constrain(nn.Linear(100, 10), {"weight": pt.Sparse(0.9)}), torch.randn(512, 100)
    pt.fit(model, (x, x @ planted.T), steps=400, progress=False)
    assert (model.weight == 0).sum() >= 900
    torch.testing.assert_close(model.weight, planted, rtol=0, atol=0.01)


@pytest.mark.parametrize("inputs", [3, 20])
def test_weights_set_by_hand_return_to_their_quota_and_no_column_is_wiped_out(inputs):
    model, x = pt.constrain(nn.Linear(inputs, 40), {"*": pt.Sparse(0.5)}), torch.randn(64, inputs)
    train(model, optimizer := pt.FastEMSA(model), x, 100 * model(x).detach(), 12)
    nn.init.normal_(model.weight, std=1e-3)
    optimizer.param_groups[0]["lr"] = 1e-6
    train(model, optimizer, x, model(x).detach() + 1, 8)
    assert_in(pt.Sparse(0.5), model.weight)
    assert model.weight.any(0).all()


def test_a_shrunk_classifier_improves_on_the_default_rate():
    (x, y), model = digits()[0], nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    train(model, torch.optim.Adam(model.parameters(), 0.01), x, y, 60, F.cross_entropy)
    signs = pt.constrain(model, {"1": pt.Ternary()}, data=x)[1].weight.sign()
    optimizer, losses = pt.FastEMSA(model), [F.cross_entropy(model(x), y).item()]
    for rows in torch.randperm(len(x)).repeat(2).split(70):
        train(model, optimizer, x[rows], y[rows], 1, F.cross_entropy)
        losses.append(F.cross_entropy(model(x), y).item())
    assert max(losses) < 1.1 * losses[0] and losses[-1] < 0.9 * losses[0]
    assert (model[1].weight.sign() == signs).float().mean() > 0.95
    assert optimizer.plan()[0].reason.endswith("fine-tuned")
    train(pt.initialise(model, "normal"), optimizer := pt.FastEMSA(model), x, y, 1, F.cross_entropy)
    assert "fine-tuned" not in str(optimizer.plan())


def test_a_transposed_layer_trains_as_a_plain_one_does():
    Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D

    plain, transposed, x = nn.Linear(150, 6).double(), Conv1D(6, 150).double(), torch.randn(32, 150).double()
    transposed.load_state_dict({"weight": plain.weight.T, "bias": plain.bias})
    start = plain.weight.sign()
    for model in (plain, transposed):
        train(pt.constrain(model, {"*": pt.Ternary(0.5)}), pt.FastEMSA(model), x, x[:, :6], 24)
    torch.testing.assert_close(transposed.weight.T, plain.weight)
    assert (start * plain.weight < 0).any()


@pytest.mark.parametrize("inputs", [12, 48])
def test_bounded_least_squares_reaches_its_optimum_not_the_clipped_one(inputs):
    from scipy.optimize import nnls

    x = torch.randn(256, inputs) + torch.randn(256, 1)
    y = x @ (free := torch.randn(inputs, 1) / 2)
    best = torch.tensor(nnls(x, y[:, 0])[0]).float()
    assert (best - free[:, 0].clamp_min(0)).abs().max() > 0.1
    model = pt.constrain(nn.Linear(inputs, 1, bias=False), {"*": pt.Box(0, math.inf)})
    pt.fit(model, (x, y), steps=600, batch_size=256, progress=False)
    torch.testing.assert_close(model.weight[0], best, rtol=0, atol=0.01)


def test_sparse_weights_find_their_columns_among_correlated_ones():
    x = torch.randn(256, 20) + torch.randn(256, 1)
    y = x @ (torch.randn(20, 1) / 20).index_fill_(0, torch.arange(4), 1.0)
    model = pt.constrain(nn.Linear(20, 1, bias=False), {"*": pt.Sparse(0.8)})
    pt.fit(model, (x, y), steps=400, batch_size=256, progress=False)
    assert model.weight[0].nonzero().flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_weights_loaded_under_a_live_optimizer_are_not_undone(weight_set):
    model, other = hidden(weight_set), hidden(weight_set, seed=1)
    train(model, optimizer := pt.FastEMSA(model), *regression(), 30)
    optimizer.param_groups[0]["lr"] = 1e-7
    train(model, optimizer, *regression(), 2)
    model.load_state_dict(other.state_dict())
    train(model, optimizer, *regression(), 8)
    assert_same(model, other, 1e-4)


def test_a_new_set_takes_nothing_over_from_the_old_one():
    model = hidden(pt.Binary())
    train(model, optimizer := pt.FastEMSA(model), *regression(), 30)
    optimizer.param_groups[0]["lr"] = 1e-7
    train(model, optimizer, *regression(), 2)
    before = copy.deepcopy(pt.constrain(model, {"[24]": pt.Box(-9, 9)}))
    train(model, optimizer, *regression(), 8)
    assert_same(model, before, 1e-4)


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("inputs", [8, 64])
def test_inputs_of_any_size(inputs, size):
    x = torch.randn(128, inputs)
    model, y = pt.constrain(nn.Linear(inputs, 4, bias=False), {"*": pt.Binary()}), x @ torch.randn(inputs, 4).sign()
    losses = train(model, pt.FastEMSA(model), size * x, y / inputs**0.5, 60, lambda out, y: F.mse_loss(out / size, y))
    assert losses[-1] < losses[0] / 3


def test_a_float_checkpoint_with_its_middle_layers_constrained():
    model, (x, y) = pt.resnet_mlp(4, 1, 32, 3), regression()
    pt.fit(model, (x, y), steps=100, progress=False)
    checkpoint, modules = copy.deepcopy(model), list(model.modules())
    assert pt.constrain(model, {"[1-3]": pt.Ternary(), "2.branch.0.weight": None}) is model
    assert list(model.modules()) == modules
    changed = [name for name, p in checkpoint.named_parameters() if not torch.equal(p, model.get_parameter(name))]
    assert changed == ["1.branch.0.weight", "3.branch.0.weight"]
    damaged = F.mse_loss(model(x), y)
    pt.fit(model, (x, y), steps=100, progress=False)
    assert F.mse_loss(model(x), y) < damaged / 10
    assert_in(pt.Ternary(), model[1].branch[0].weight)
    assert pt.constrain(model, {"*": None}).state_dict().keys() == checkpoint.state_dict().keys()


@pytest.mark.parametrize(
    ("sets", "error", "message"),
    [
        ({"0": pt.Binary(), "blocks.*": pt.Binary()}, ValueError, r"'blocks\.\*' matches no .* 0, 2, 4, 6"),
        ({"1": pt.Binary()}, ValueError, "matches no"),
        ({"0": pt.Binary}, TypeError, "brackets"),
        (pt.Binary(), TypeError, "patterns"),
        ({"0": pt.Binary(), "6": pt.Sparse(0.95)}, ValueError, "would zero all 16"),
        ({"0": UnitRows()}, ValueError, "each entry on its own"),
        ({"0": pt.WeightSet()}, NotImplementedError, "nearest"),
    ],
)
def test_a_bad_request_changes_nothing(sets, error, message):
    with pytest.raises(error, match=message):
        pt.constrain(model := mlp(), sets)
    assert_same(model, mlp(), 0)


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_a_float_checkpoint_loads_before_or_after(weight_set):
    model = copy.deepcopy(hidden(weight_set, seed=1))
    model.load_state_dict(checkpoint := mlp(width=32).state_dict())
    torch.testing.assert_close(model.state_dict(), hidden(weight_set).state_dict(), rtol=0, atol=0)
    pt.constrain(model, {"*": None}).load_state_dict(checkpoint)
    assert_same(model, mlp(width=32), 0)
    assert b"pontryagin" not in pickle.dumps(model)


@pytest.mark.parametrize("name", ["emsa", "msa", "gradient-msa", "adamw"])
def test_other_methods_refuse(name):
    with pytest.raises(ValueError, match="out of their sets"):
        pt.fit(hidden(pt.Binary()), regression(), optimizer=name)


def test_constraining_and_freeing_under_a_live_optimizer():
    model, data = mlp(width=32), regression()
    train(model, optimizer := pt.FastEMSA(model), *data, 20)
    train(pt.constrain(model, {"2": pt.Binary()}), optimizer, *data, 30)
    assert_in(pt.Binary(), model[2].weight)
    train(pt.constrain(model, {"2": None}), optimizer, *data, 30)
    assert rules(optimizer)["2.weight"] == "closed form" and len(model[2].weight[0].abs().unique()) > 1


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_resuming_is_exact_and_a_zero_rate_moves_nothing(weight_set):
    straight, first, second, data = *(hidden(weight_set, seed=seed) for seed in (0, 0, 1)), regression()
    train(straight, pt.FastEMSA(straight), *data, 40)
    train(first, optimizer := pt.FastEMSA(first), *data, 19)
    torch.save([first.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(weights)
    (optimizer := pt.FastEMSA(second)).load_state_dict(state)
    train(second, optimizer, *data, 21)
    assert_same(second, straight, 0)
    optimizer.param_groups[0]["lr"] = 0
    train(second, optimizer, *data, 9)
    assert_same(second, straight, 0)


def test_flips_follow_the_schedule():
    x, y = regression(2000)
    run = pt.fit(hidden(pt.Binary()), (x, y + torch.randn_like(y)), steps=200, progress=False)
    flips = torch.tensor(run.history["flip_rate"])
    assert flips[-12:].mean() < flips[30:60].mean() / 5


@pytest.mark.parametrize("weight_set", SETS, ids=repr)
def test_bad_batches_zero_gradients_and_a_zero_start(weight_set):
    model, (x, y) = hidden(weight_set), regression()
    pt.initialise(model[4], "zeros")
    assert_in(weight_set, model[4].weight)
    losses = train(model, optimizer := pt.FastEMSA(model), x, y, 100)
    assert losses[-1] < losses[0] / 3
    before = flat(model)
    train(model, optimizer, x * math.nan, y, 5)
    assert torch.equal(flat(model), before)
    train(model, optimizer, x, y, 20, lambda output, _: 0 * output.sum())
    assert all(tensor.isfinite().all() for tensor in [flat(model), *tensors_in(dict(optimizer.state))])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("weight_set", [pt.Ternary(0.5), FourBit(), pt.Box(-0.3, 0.3)], ids=repr)
def test_other_precisions(weight_set, dtype, tmp_path):
    model = pt.constrain(mlp(width=32).to(dtype), {"[24]": weight_set})
    losses = train(model, pt.FastEMSA(model), *(part.to(dtype) for part in regression()), 80)
    assert losses[-1] < losses[0] / 3
    pt.save_packed(model, tmp_path / "file")
    assert_same(pt.load_packed(mlp(width=32, seed=1).to(dtype), tmp_path / "file"), model, 0)


def test_layers_that_hooks_miss_or_that_run_twice():
    def forward(self, x):
        return self.head(self.twice(self.twice(self.attend(self.lift(x)[:, None])[:, 0]).tanh()))

    parts = {"lift": nn.Linear(4, 16), "twice": nn.Linear(16, 16), "head": nn.Linear(16, 1), "unused": nn.Linear(3, 3)}
    model = Wired(forward, attend=nn.TransformerEncoderLayer(16, 2, 16, 0, batch_first=True), **parts)
    pt.constrain(model, {"*": pt.Binary(), "lift": None})
    missed = model.attend.self_attn.out_proj.weight
    start = missed.sign()
    losses = train(model, pt.FastEMSA(model), *regression(), 80)
    assert losses[-1] < losses[0] / 3 and not torch.equal(missed.sign(), start)
    assert_in(pt.Binary(), missed)


@pytest.mark.parametrize("first", [0, 1])
def test_constrained_heads_that_take_turns_both_learn(first):
    model = pt.constrain(nn.ModuleList(nn.Linear(16, 8) for _ in range(2)), {"*": pt.Sparse(0.5)})
    optimizer, x, losses = pt.FastEMSA(model), torch.randn(128, 16), {}
    y = x[:, :8] + x[:, 8:]
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for step in range(first, 200):
        optimizer.zero_grad(set_to_none=False)
        losses[step % 2] = F.mse_loss(model[step % 2](x), y)
        losses[step % 2].backward()
        optimizer.step()
    assert max(losses.values()) < 0.05


def test_a_spike_does_not_freeze_a_constrained_layer():
    model = pt.constrain(nn.Sequential(nn.Linear(16, 16, bias=False)), {"0": pt.Box(-5, 5)})
    optimizer, x, truth = pt.FastEMSA(model), torch.randn(256, 16), 0.3 * torch.randn(16, 16)
    train(model, optimizer, x, x @ truth, 140)
    train(model, optimizer, x, x @ truth, 2, lambda output, target: 1e4 * F.mse_loss(output, target))
    assert train(model, optimizer, x, x @ (truth + 0.05 * torch.randn(16, 16)), 250)[-1] < 1e-4


def test_a_layer_constrained_in_mid_run_waits_for_the_size_of_its_inputs():
    (x, y), model = regression(256), mlp()
    model[0].weight.data /= 100
    optimizer, y = pt.FastEMSA(model), y + 0.3 * torch.randn_like(y)
    train(model, optimizer, 100 * x, y, 135)
    pt.constrain(model, {"0": pt.Box(-10, 10)})
    assert max(train(model, optimizer, 100 * x, y, 30)) < y.var() / 3
