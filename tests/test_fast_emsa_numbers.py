"""FastEMSA on awkward numbers."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same, flat, mlp, regression, tensors_in, train
from torch import nn

import pontryagin as pt

both_norms = pytest.mark.parametrize("norm", ["rms", "spectral"])


@both_norms
def test_far_ahead_of_adam_on_a_smooth_problem(norm):
    x, y = regression(256)
    ours = train(model := mlp(), pt.FastEMSA(model, norm=norm), x, y, 200)[-1]
    adam = min(train(model := mlp(), torch.optim.Adam(model.parameters(), lr), x, y, 200)[-1] for lr in (0.01, 0.03))
    assert ours < adam / 5


@both_norms
def test_singular_moments(norm):
    x, y, model = torch.randn(2, 64), torch.randn(2, 4), nn.Linear(64, 4)
    x[:, 0], x[:, 1] = 0, x[:, 2]
    losses = train(model, pt.FastEMSA(model, 0.1, norm=norm), x, y, 100)
    assert flat(model).isfinite().all()
    assert losses[-1] < 0.7 * losses[0]


def test_a_failed_factorisation_retries_with_more_damping_then_keeps_the_last_factor(monkeypatch):
    model, (x, y) = nn.Linear(4, 1), regression()
    optimizer = pt.FastEMSA(model)
    train(model, optimizer, x, y, 1)
    kept, diagonals = optimizer.state[model.weight]["input_factor"].clone(), []

    def failing(matrix):
        diagonals.append(matrix[0, 0, 0].item())
        return torch.full_like(matrix, math.nan), torch.ones(len(matrix), dtype=torch.int32)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", failing)
    train(model, optimizer, x, y, 1)
    assert diagonals == sorted(set(diagonals))
    assert diagonals[-1] > 1000 * diagonals[0]
    assert optimizer.failed_factorisations == 1
    assert torch.equal(optimizer.state[model.weight]["input_factor"], kept)
    assert flat(model).isfinite().all()


@pytest.mark.parametrize("at_step", [0, 2, 21])
@pytest.mark.parametrize("fault", [math.nan, math.inf, "empty"])
def test_a_bad_batch_leaves_no_trace(fault, at_step):
    (x, y), model, twin = regression(), mlp(), mlp()
    optimizer = pt.FastEMSA(model, weight_decay=0.1)
    train(model, optimizer, x, y, at_step)
    bad = (x[:0], y[:0]) if fault == "empty" else (x, y.index_fill(0, torch.tensor(3), fault))
    train(model, optimizer, *bad, 1)
    assert optimizer.skipped_steps == 1
    train(model, optimizer, x, y, 10)
    train(twin, pt.FastEMSA(twin, weight_decay=0.1), x, y, at_step + 10)
    assert_same(model, twin, 0)


def test_a_long_run_of_skips_raises():
    (x, y), model = regression(), mlp()
    with pytest.raises(FloatingPointError, match="in a row"):
        train(model, pt.FastEMSA(model), x * math.nan, y, 100)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**20, 128])
def test_the_scale_of_the_loss_has_no_effect(scale):
    x, y = regression()
    models = [nn.Sequential(mlp(outputs=8), nn.LayerNorm(8), nn.Linear(8, 1)) for _ in range(2)]
    for model, factor in zip(models, (1, scale), strict=True):
        train(model, pt.FastEMSA(model), x, y, 15, lambda output, target, k=factor: k * F.mse_loss(output, target))
    assert_same(*models, 1e-3)


def zeroed_head():
    model = mlp()
    pt.initialise(model[-1], "zeros")
    return model


@pytest.mark.parametrize(
    ("build", "batch", "inputs", "targets"),
    [
        (mlp, 128, 1, 1),
        (mlp, 8, 1, 1),
        (mlp, 128, torch.tensor([1e3, 1, 1e-2, 50]), 1),
        (lambda: mlp(activation=nn.ReLU), 128, torch.tensor([1e3, 1, 1e-2, 50]), 1),
        (lambda: mlp(activation=nn.ReLU), 128, 1e6, 1),
        (lambda: mlp(activation=nn.ReLU), 128, 1, 1e3),
        (mlp, 128, 1, 1e-3),
        (lambda: pt.resnet_mlp(4, 1, 8, 200, step=0.1), 128, 1, 1),
        (zeroed_head, 128, 1, 1),
    ],
    ids=["no schedule", "batch 8", "raw x", "raw x relu", "huge x", "large y", "small y", "200 blocks", "zeroed head"],
)
def test_defaults_are_no_worse_than_adamws(build, batch, inputs, targets):
    x, y = regression(512)
    x, y, ends = x * inputs, (y + 2) * targets, []
    for make in (pt.FastEMSA, lambda model: torch.optim.AdamW(model.parameters())):
        torch.manual_seed(0)
        optimizer = make(model := build())
        for rows in torch.randint(512, (60 if len(model) > 100 else 300, batch)):
            train(model, optimizer, x[rows], y[rows], 1)
        ends.append(F.mse_loss(model(x), y).item())
    assert ends[0] < ends[1]


def test_a_well_trained_model_is_not_wrecked():
    (x, y), rises = regression(256), {1: [], 20: []}
    for trained in (mlp(seed=seed) for seed in range(3)):
        untrained = train(trained, pt.FastEMSA(trained), x, y, 300)[0]
        for warm_up, own in rises.items():
            optimizer = pt.FastEMSA(model := copy.deepcopy(trained))
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step, n=warm_up: min(1, (step + 1) / n))
            losses = train(model, optimizer, x, y, 100, scheduler=scheduler)
            assert losses[-1] < losses[0] <= max(losses) < 2e-3 * untrained
            own.append(max(losses) / losses[0])
    # Harm is seen at 3 times the first energy, and the step already under way can multiply that by 20.
    assert max(map(max, rises.values())) < 100


def test_a_loss_that_grows_for_its_own_reasons_does_not_stall_training():
    (x, y), model = regression(256), mlp()
    optimizer = pt.FastEMSA(model)
    train(model, optimizer, x, y, 5)
    losses = train(model, optimizer, x, y, 300, lambda output, target: 1e3 * F.mse_loss(output, target))
    assert losses[-1] < losses[0] / 100


@both_norms
def test_stays_finite_past_convergence_and_at_a_zero_gradient(norm):
    x, model = torch.randn(128, 3), nn.Linear(3, 1)
    optimizer = pt.FastEMSA(model, norm=norm)
    assert max(train(model, optimizer, x, x.sum(1, keepdim=True), 1300)[-500:]) < 1e-4
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
    before, optimizer = flat(model), pt.FastEMSA(model, norm=norm)
    train(model, optimizer, x, x, 60, lambda output, _: 0 * output.sum())
    assert torch.equal(flat(model), before)
    assert all(tensor.isfinite().all() for tensor in tensors_in(optimizer.state))


@pytest.mark.parametrize(("dtype", "kept"), [(torch.float64, torch.float64), (torch.bfloat16, torch.float32)])
def test_precision_of_the_state(dtype, kept):
    x, y = (part.to(dtype) for part in regression())
    model = nn.Sequential(mlp(outputs=8), nn.LayerNorm(8), nn.Linear(8, 1)).to(dtype)
    optimizer, reloaded = pt.FastEMSA(model), pt.FastEMSA(model)
    losses = train(model, optimizer, x, y, 60)
    assert losses[-1] < losses[0] / 5
    reloaded.load_state_dict(optimizer.state_dict())
    assert {tensor.dtype for tensor in tensors_in(reloaded.state)} == {kept}
    torch.testing.assert_close(reloaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


def poisson(model, optimizer, steps, boundary_first=False):
    x = torch.linspace(-1, 1, 128)[:, None].requires_grad_()
    ends = torch.tensor([[-1.0], [1.0]])
    for _ in range(steps):
        optimizer.zero_grad()
        at_ends = model(ends) if boundary_first else None
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        at_ends = model(ends) if at_ends is None else at_ends
        ((bend + math.pi**2 * torch.sin(math.pi * x)).square().mean() + at_ends.square().mean()).backward()
        optimizer.step()
    return (model(x) - torch.sin(math.pi * x)).abs().max().item()


def test_a_derivative_loss_trains_with_no_schedule():
    ours = poisson(model := mlp(1), pt.FastEMSA(model), 300)
    assert ours < 0.003


def test_the_order_of_interior_and_boundary_calls_does_not_matter(float64):
    models = mlp(1), mlp(1)
    for model, boundary_first in zip(models, (False, True), strict=True):
        poisson(model, pt.FastEMSA(model), 20, boundary_first)
    assert_same(*models)


def test_a_last_bias_without_a_gradient_stays_put():
    model, x = mlp(1), torch.linspace(-1, 1, 128)[:, None].requires_grad_()
    optimizer, bias = pt.FastEMSA(model), model[-1].bias.item()
    for _ in range(100):
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (loss := F.mse_loss(slope, x.detach().cos())).backward()
        optimizer.step()
    assert loss < 3e-3
    assert model[-1].bias.item() == bias


def test_a_penalty_on_the_weights_reaches_the_ridge_solution(float64):
    (x, y), model = regression(), nn.Linear(4, 1, bias=False)
    optimizer = pt.FastEMSA(model)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    train(model, optimizer, x, y, 300, lambda out, t: F.mse_loss(out, t) + model.weight.square().sum(), scheduler)
    ridge = torch.linalg.solve(x.T @ x / len(x) + torch.eye(4), x.T @ y / len(x))
    torch.testing.assert_close(model.weight.T, ridge, rtol=0, atol=1e-3)


def test_weight_decay_spares_biases_and_normalisation():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm((3, 4)))
    before = copy.deepcopy(model.state_dict())
    train(model, pt.FastEMSA(model, weight_decay=1), torch.randint(5, (8, 3)), None, 10, lambda out, _: 0 * out.sum())
    shrunk = {name for name, now in model.state_dict().items() if not torch.equal(now, before[name])}
    assert shrunk == {"0.weight", "1.weight"}
    assert model[1].weight.norm() < before["1.weight"].norm()


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"lr": math.nan}, {"momentum": 1}, {"norm": "l1"}, {"weight_decay": -1}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pt.FastEMSA(mlp(), **options)


def test_a_final_batch_norm_does_not_change_the_energy():
    """Its gain follows the size of the weights before it, which has no bearing on the loss."""
    dampings = []
    for shrink in (1, 0.1):
        model, (x, y) = mlp(outputs=3).append(nn.BatchNorm1d(3, eps=1e-12)), regression()
        optimizer = pt.FastEMSA(model, lr=0)
        model[-2].weight.data *= 1 / shrink
        train(model, optimizer, x, y.repeat(1, 3), 1)
        model[-2].weight.data *= 1 / shrink
        train(model, optimizer, x, y.repeat(1, 3), 8)
        dampings.append(optimizer.diagnostics["damping"])
    assert dampings[1] == pytest.approx(dampings[0], abs=1e-3)


@pytest.mark.parametrize("option", [{"maximize": True}, {"betas": (0.9, 0.99)}])
def test_another_optimizers_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        pt.FastEMSA([{"params": mlp().parameters(), **option}])


def test_a_tensor_as_the_rate_is_followed():
    models, rate = (mlp(), mlp()), torch.tensor(2.0**-4)
    optimizers = pt.FastEMSA(models[0], rate), pt.FastEMSA(models[1], 2.0**-4)
    for _ in range(2):
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, *regression(), 10)
        rate /= 2
        optimizers[1].param_groups[0]["lr"] /= 2
    assert optimizers[0].param_groups[0]["lr"] is rate
    assert_same(*models, 0)


@pytest.mark.parametrize("seed", range(8))
def test_no_finite_gradient_gives_a_weight_that_is_not_finite(seed):
    """Gradients of any size, rank and sparsity, beside moments that have nothing to do with them."""
    torch.manual_seed(seed)
    model = nn.Sequential(mlp(outputs=12, seed=seed), nn.LayerNorm(12), nn.Linear(12, 12))
    optimizer = pt.FastEMSA(model if seed % 2 else model.parameters(), norm=["rms", "spectral"][seed // 2 % 2])
    for _ in range(80):
        optimizer.zero_grad()
        model(regression(4)[0] * 10 ** float(torch.randint(-20, 15, ()))).square().mean().backward()
        for parameter in model.parameters():
            rows = torch.randn(len(parameter), *[1] * (parameter.ndim - 1))
            entries = torch.randn_like(parameter) if torch.rand(()) < 0.5 else rows.expand_as(parameter)
            parameter.grad = (
                entries * 10.0 ** torch.randint(-44, 32, ()) * (torch.rand_like(parameter) < torch.rand(()))
            )
        optimizer.step()
        assert flat(model).isfinite().all()
    assert optimizer.skipped_steps < 20


def test_one_wild_first_batch_does_not_spoil_the_run():
    (x, y), ends = regression(), []
    for factor in (1, 1e6):
        optimizer = pt.FastEMSA(model := mlp())
        train(model, optimizer, x, factor * y, 1)
        ends.append(min(train(model, optimizer, x, y, 400)))
    assert ends[1] < 10 * ends[0]


def test_the_steps_own_products_keep_full_precision(request):
    class TenBits(torch.overrides.TorchFunctionMode):
        """What a GPU does to a product's operands when it is allowed to."""

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if "bmm" in function.__name__ and torch.backends.mkldnn.matmul.fp32_precision == "tf32":
                arguments = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in arguments]
            return function(*arguments, **keywords or {})

    plain, model = mlp(), mlp()
    train(plain, pt.FastEMSA(plain), *regression(), 30)
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"))
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    with TenBits():
        assert torch.bmm(third := torch.full((1, 1, 1), 1 / 3), torch.ones(1, 1, 1)) != third
        train(model, pt.FastEMSA(model), *regression(), 30)
    assert torch.backends.mkldnn.matmul.fp32_precision == "tf32"
    assert_same(plain, model, 0)


@pytest.mark.parametrize("pruned_at", [0, 30])
def test_an_entry_whose_gradient_is_kept_at_zero_stays_put(pruned_at):
    (x, y), model = regression(), mlp()
    optimizer = pt.FastEMSA(model, weight_decay=0.1)
    train(model, optimizer, x, y, pruned_at)
    masks = [torch.rand_like(parameter) < 0.5 for parameter in model[:-1].parameters()]
    for parameter, mask in zip(model.parameters(), masks, strict=False):
        parameter.data *= mask
        parameter.register_hook(mask.mul)
    losses = train(model, optimizer, x, y, 150)
    assert losses[-1] < losses[0] / 20
    assert not any(parameter[~mask].any() for parameter, mask in zip(model.parameters(), masks, strict=False))


def test_rare_inputs_are_not_memorised():
    """Most rows are soon fitted, and a lightly damped step would fit the rest by inputs that only they have."""
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(x))
    x, y = torch.cat([x[order] / 16, torch.rand(len(x), 192) < 0.01], 1).float(), y[order]
    errors = {}
    for method in ("fast-emsa", "adamw"):
        model = mlp(256, 10, 64, nn.ReLU)
        pt.fit(model, (x[:1200], y[:1200]), "cross_entropy", optimizer=method, steps=150, batch_size=64, progress=False)
        errors[method] = (model(x[1200:]).argmax(1) != y[1200:]).float().mean()
    assert errors["fast-emsa"] < errors["adamw"]
