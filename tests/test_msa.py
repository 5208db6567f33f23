"""The published methods: the theory, as tests."""

import copy
import functools
import itertools
import math

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from problems import Wired, assert_same, flat, mlp, regression, train
from torch import nn
from torch.func import functional_call

import pontryagin as pt
from pontryagin.maximisers.lbfgs import maximise_lbfgs
from pontryagin.maximisers.line import lowest_along

pytestmark = pytest.mark.usefixtures("float64")


def network(depth=3):
    torch.manual_seed(0)
    return pt.resnet_mlp(4, 1, 3, depth)


def hamiltonian(stage, x, p, parameters):
    return (p * functional_call(stage, parameters, x)).sum() / len(x)


def test_costates_against_autograd_and_finite_differences():
    model, (x, y) = network(), regression(6)
    sweep = pt.trajectory(model, x, y, "mse")
    assert (len(sweep.states), len(sweep.costates), len(sweep.hamiltonians)) == (6, 6, 5)
    for n, (state, costate) in enumerate(zip(sweep.states, sweep.costates, strict=True)):

        def rest(state, n=n):
            return F.mse_loss(model[n:](state), y)

        torch.testing.assert_close(state, model[:n](x))
        torch.testing.assert_close(costate, -len(x) * torch.func.grad(rest)(state))
        nudge = 1e-6 * torch.randn_like(state)
        difference = (rest(state + nudge) - rest(state - nudge)) / 2
        torch.testing.assert_close(-(costate * nudge).sum() / len(x), difference, rtol=1e-6, atol=1e-14)
        if n:
            torch.testing.assert_close(sweep.hamiltonians[n - 1], (costate * state).sum(1).mean())


def test_a_trajectory_leaves_the_model_alone():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 5))
    tokens, before, random = torch.arange(5), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    sweep = pt.trajectory(model, tokens, tokens, "cross_entropy")
    assert sweep.states[2].min() < 0 <= sweep.states[3].min()
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_one_ascent_step_on_the_hamiltonian_is_sgd():
    (x, y), ascended, ours, sgd = regression(16), network(), network(), network()
    sweep = pt.trajectory(ascended, x, y, "mse")
    for stage, state, costate in zip(ascended, sweep.states, sweep.costates[1:], strict=False):
        named = dict(stage.named_parameters())
        slopes = torch.autograd.grad(hamiltonian(stage, state, costate, named), list(named.values()))
        for parameter, slope in zip(named.values(), slopes, strict=True):
            parameter.data += 0.1 * slope
    train(ours, pt.GradientMSA(ours, 0.1), x, y, 1)
    train(sgd, torch.optim.SGD(sgd.parameters(), 0.1), x, y, 1)
    assert_same(ascended, sgd, 1e-14)
    assert_same(ours, sgd, 0)


def test_gradient_msa_spares_biases_and_ramps_momentum():
    model = nn.Linear(2, 1)
    optimizer = pt.GradientMSA(model, 0.1, momentum=0.1, nesterov=True, weight_decay=1)
    ramp, weight, bias = pt.MomentumRamp(optimizer, 4, 0.5, 0.9), model.weight.clone(), model.bias.clone()
    momenta = []
    for _ in range(6):
        momenta.append(optimizer.param_groups[0]["momentum"])
        train(model, optimizer, torch.ones(1, 2), None, 1, lambda out, _: 0 * out.sum(), ramp)
    assert momenta == pytest.approx([0.5, 0.6, 0.7, 0.8, 0.9, 0.9])
    assert torch.equal(model.bias, bias)
    assert model.weight.norm() < weight.norm()


def test_batched_lbfgs_on_rosenbrock_and_at_a_flat_start():
    def valley(z):
        height = torch.func.grad_and_value(lambda z: -((1 - z[0]) ** 2) - 10 * (z[1] - z[0] ** 2) ** 2)
        slope, value = torch.func.vmap(height)(z)
        return value, lambda: slope

    starts = torch.tensor([[-1.2, 1.0], [0, 0], [3, -2], [1, 1]])
    torch.testing.assert_close(maximise_lbfgs(valley, starts, 80), torch.ones(4, 2), rtol=0, atol=1e-5)
    alone = torch.cat([maximise_lbfgs(valley, start[None], 6) for start in starts])
    torch.testing.assert_close(maximise_lbfgs(valley, starts, 6), alone)


def test_lbfgs_asks_only_for_slopes_that_it_uses_and_gives_up_on_a_negligible_rise():
    def climbed(height, start, **options):
        values, slopes = [], []

        def evaluate(z):
            values.append(height(z[0]))
            return values[-1][None], lambda: slopes.append(z) or torch.func.grad(height)(z[0])[None]

        return maximise_lbfgs(evaluate, start, 4, **options), len(values), len(slopes)

    def bowl(z):
        return z.sum() - (z.square() * torch.arange(1, 9) ** 2).sum()

    def cliffs(z):
        return z.sum() - 3 * z.detach().norm() * (z.norm() > 1e-6)

    start = torch.zeros(1, 8)
    end, values, slopes = climbed(bowl, start)
    assert bowl(end[0]) > 0 and (values, slopes) == (6, 4)  # The first trial fails, and the last needs no slope.
    assert torch.equal(climbed(bowl, start, negligible=1e3)[0], end)
    assert climbed(cliffs, start)[1] > 10
    end, values, slopes = climbed(cliffs, start, negligible=1.0)
    assert end is start and (values, slopes) == (3, 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_filter_of_one_pixel_keeps_its_memory_format(layout):
    model, seen = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)).to(memory_format=layout), set()
    model[0].register_forward_hook(lambda _, __, output: seen.add(output.is_contiguous(memory_format=layout)))
    train(model, pt.EMSA(model, iterations=2), torch.randn(4, 3, 5, 5), torch.randn(4, 2, 5, 5), 1)
    assert seen == {True}


@pytest.mark.parametrize("rho", ["auto", 5.0])
def test_a_pass_whose_gradient_was_set_to_zeros_does_not_count(rho):
    def stepped(discarded):
        model, x = network(), regression()[0]
        optimizer = pt.EMSA(model, rho=rho, iterations=2)

        def closure(x=x):
            optimizer.zero_grad(set_to_none=False)
            (loss := model(x).square().mean()).backward()
            return loss

        if discarded:
            closure(5 * x)
        optimizer.step(closure)
        return model

    assert_same(stepped(True), stepped(False))


def test_stages_are_replayed_in_their_own_memory_format():
    def trained(layout):
        torch.manual_seed(0)
        model, seen = pt.resnet_conv(1, 2, 3, 1, size=8).to(memory_format=layout), set()
        for stage in model[:2]:
            stage[0].register_forward_hook(lambda _, __, output: seen.add(output.is_contiguous(memory_format=layout)))
        train(model, pt.EMSA(model, iterations=2), torch.randn(4, 1, 8, 8), torch.arange(4) % 2, 2, F.cross_entropy)
        assert seen == {True}
        return model

    assert_same(trained(torch.channels_last), trained(torch.contiguous_format))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("convolution", [False, True])
def test_each_stage_finds_scipys_maximiser(convolution):
    rho, decay, (x, y), model = 3.0, 0.1, regression(30), network(2)
    if convolution:
        stage = pt.Residual(nn.Sequential(nn.Conv2d(2, 2, (1, 2), padding="same"), nn.Tanh()), 0.5)
        head = nn.Sequential(nn.Flatten(), nn.Linear(8, 1))
        x, model = x.view(30, 1, 2, 2), nn.Sequential(nn.Conv2d(1, 2, 1), stage, head)
    old, sweep = copy.deepcopy(model), pt.trajectory(model, x, y, "mse")
    train(model, pt.EMSA(model, rho, weight_decay=decay, iterations=150), x, y, 1)
    for n, stage in enumerate(old):
        shapes = {name: p.shape for name, p in stage.named_parameters()}

        def negated(vector, n=n, stage=stage, shapes=shapes):
            theta, state = torch.tensor(vector, requires_grad=True), sweep.states[n].clone().requires_grad_()
            parts = theta.split([shape.numel() for shape in shapes.values()])
            named = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
            h = hamiltonian(stage, state, sweep.costates[n + 1], named)
            (back,) = torch.autograd.grad(h * len(x), state, create_graph=True)
            errors = (sweep.states[n + 1] - functional_call(stage, named, state), sweep.costates[n] - back)
            regulariser = sum(decay / 2 * w.square().sum() for w in named.values() if w.ndim > 1)
            value = regulariser - h + rho / 2 * sum(error.square().sum() for error in errors) / len(x)
            return value.item(), torch.autograd.grad(value, theta)[0].numpy()

        best = scipy.optimize.minimize(negated, flat(stage).numpy(), jac=True, method="BFGS", tol=1e-10)
        np.testing.assert_allclose(flat(model[n]), best.x, atol=1e-4)


def test_batching_and_the_order_of_stages_do_not_matter():
    models = network(), network(), network()
    options = [{}, {"batched": False}, {"stages": list(models[2])[::-1]}]
    for model, extra in zip(models, options, strict=True):
        train(model, pt.EMSA(model, **extra), *regression(32), 4)
    assert_same(models[0], models[1])
    assert_same(models[0], models[2])


def test_stages_that_only_look_alike_are_not_batched():
    def build():
        torch.manual_seed(0)
        steps = [pt.Residual(pt.initialise(nn.Linear(4, 4), "zeros"), step) for step in (0.1, 1.0)]
        branching = [Wired(clipped, layer=nn.Linear(4, 4)) for _ in range(2)]
        return nn.Sequential(*steps, *branching, nn.Linear(4, 1))

    def clipped(self, x):
        return self.layer(x) if x.sum() > 0 else self.layer(x.tanh())

    models = build(), build()
    for model, batched in zip(models, (True, False), strict=True):
        train(model, pt.EMSA(model, 5.0, batched=batched), *regression(32), 2)
    assert_same(*models)


class Push(nn.Module):
    def __init__(self, dynamics):
        super().__init__()
        self.register_buffer("dynamics", dynamics)
        self.control = nn.Parameter(torch.zeros(1, 2))

    def forward(self, x):
        return x @ self.dynamics.T + self.control


def linear_quadratic(make, weight, steps):
    """Minimise ½‖x[N]‖² + weight/2 Σ‖u[n]‖². Returns the controls found, and Riccati's."""
    dynamics, start = torch.tensor([[1.0, 0.2], [-0.3, 0.9]]), torch.tensor([[1.0, -2.0]])
    model = nn.Sequential(*(Push(dynamics) for _ in range(4)))
    train(model, make(model), start, None, steps, lambda end, _: end.square().sum() / 2)
    cost, gains, state, exact = torch.eye(2), [], start[0], []
    for _ in model:
        gains.insert(0, torch.linalg.solve(weight * torch.eye(2) + cost, cost @ dynamics))
        cost = dynamics.T @ cost @ (dynamics - gains[0])
    for gain in gains:
        exact.append(-gain @ state)
        state = dynamics @ state + exact[-1]
    return flat(model), torch.cat(exact)


@pytest.mark.parametrize(
    ("make", "weight"),
    [
        (lambda model: pt.MSA(model, weight_decay=10), 10),
        (lambda model: pt.MSA(model, regularizer=lambda named: 5 * named["control"].square().sum()), 10),
        (lambda model: pt.EMSA(model, 3.0, weight_decay=1), 1),
        (lambda model: pt.EMSA(model, weight_decay=1), 1),
    ],
)
def test_a_linear_quadratic_problem_reaches_riccatis_optimum(make, weight):
    torch.testing.assert_close(*linear_quadratic(make, weight, 60), rtol=0, atol=1e-5)


def test_basic_msa_diverges_where_the_regulariser_is_weak():
    found, exact = linear_quadratic(lambda model: pt.MSA(model, weight_decay=1), 1, 15)
    assert (found - exact).norm() > 1e4


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e6])
def test_automatic_rho_never_raises_the_loss_at_any_scale(scale):
    optimizer = pt.EMSA(model := network(), iterations=4)
    optimizer.rho = 0.01
    losses = train(model, optimizer, *regression(64), 20, lambda output, target: scale * F.mse_loss(output, target))
    assert all(after <= before for before, after in itertools.pairwise(losses))
    assert losses[-1] < losses[0] / 4
    assert optimizer.rejected_steps > 0


def test_extrapolation_speeds_a_full_batch_and_leaves_other_runs_as_they_were():
    def ends(batches, **options):
        models = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        models[1].load_state_dict(models[0].state_dict())
        for model, extrapolate in zip(models, (True, False), strict=True):
            optimizer = pt.EMSA(model, extrapolate=extrapolate, iterations=4, **options)
            for batch in batches:
                train(model, optimizer, *batch, 1)
        return models

    x, _ = regression(32)
    y = x * torch.tensor([3, 1, 0.3, 0.1])
    ahead, behind = (F.mse_loss(model(x), y) for model in ends([(x, y)] * 30))
    assert ahead < behind / 10
    assert_same(*ends(list(zip(x.split(8), y.split(8), strict=True))), 0)
    assert_same(*ends([(x, y)] * 3, maximiser=lambda problem, start: start + 1e-3 * problem.start_slope), 0)


@pytest.mark.parametrize(
    ("height", "best"),
    [
        (lambda t: (t - 1.7) ** 2, 1.7),
        (lambda t: t, 0),
        (lambda t: -t, 2),
        (lambda t: math.nan if t > 0.7 else -t, 0.5),
    ],
)
def test_the_lowest_point_along_a_line(height, best):
    assert lowest_along(height, height(0), 0.5) == pytest.approx(best)


def test_the_loss_falls_by_the_gain_less_a_constant_times_the_errors():
    (x, y), constants, errors = regression(32), [], []
    for rho in (30, 300, 3000, 30000):
        optimizer = pt.EMSA(model := network(), rho)
        (before,) = train(model, optimizer, x, y, 1)
        fall, seen = before - F.mse_loss(model(x), y).item(), optimizer.diagnostics
        errors.append(seen["state_error"] + seen["costate_error"])
        constants.append((seen["gain"] - fall) / errors[-1])
        assert fall > 0
    assert errors[-1] < 1e-5 * errors[0]
    assert max(map(abs, constants)) < 1.5 * abs(constants[0]) < 30


def test_a_penalty_added_to_the_loss_acts():
    (x, y), model = regression(), nn.Sequential(nn.Linear(4, 1, bias=False))
    train(model, pt.EMSA(model), x, y, 60, lambda out, t: F.mse_loss(out, t) + model[0].weight.square().sum())
    ridge = torch.linalg.solve(x.T @ x / len(x) + torch.eye(4), x.T @ y / len(x))
    torch.testing.assert_close(model[0].weight.T, ridge, rtol=0, atol=1e-4)


def test_dropout_batch_norm_attention_and_tokens():
    def block():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True))

    attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.Embedding(5, 4), attention, nn.Flatten(), block(), block(), nn.Linear(8, 5))
    tokens = torch.randint(5, (40, 2))
    losses = train(model, pt.EMSA(model, iterations=3), tokens, tokens[:, 0], 12, F.cross_entropy)
    assert losses[-1] < 0.7 * losses[0]
    assert model[3][1].num_batches_tracked == 12


def test_a_supplied_maximiser_is_used_and_a_worse_answer_ignored():
    model = nn.Sequential(nn.Linear(4, 1))
    before = flat(model)
    train(model, pt.EMSA(model, 1.0, maximiser=lambda _, start: start + 100), *regression(), 1)
    assert torch.equal(flat(model), before)

    def best_nudge(gain, start):
        return max((start + nudge for nudge in torch.cat([torch.eye(5), -torch.eye(5)]) / 8), key=gain)

    losses = train(model, pt.EMSA(model, 1.0, maximiser=best_nudge), *regression(), 2)
    assert losses[1] < losses[0]
    assert (flat(model) - before).abs().sum() == pytest.approx(0.25)


def test_bad_batches_are_skipped():
    (x, y), optimizer = regression(), pt.EMSA(model := network())
    train(model, optimizer, x * math.nan, y, 1)
    train(model, optimizer, x[:0], y[:0], 1)
    assert optimizer.skipped_steps == 2
    assert_same(model, network(), 0)


def test_automatic_rho_refuses_gradients_from_outside_its_closure():
    (x, y), optimizer = regression(), pt.EMSA(model := network())

    def closure():
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    closure()
    with pytest.raises(ValueError, match="earlier batches"):
        optimizer.step(closure)


def test_what_cannot_work_is_refused_with_the_reason():
    tied, (x, y) = mlp(), regression()
    tied[4].weight = tied[2].weight
    outer = Wired(lambda self, x: self.b(self.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 1))
    for build, message in [
        (lambda: pt.EMSA(tied), "2.weight: it belongs to 2 stages"),
        (lambda: pt.EMSA(outer), "list its stages"),
        (lambda: pt.EMSA(outer, stages=["a"]), "b.weight: it belongs to 0 stages"),
        (lambda: pt.EMSA(mlp().bfloat16()), "bfloat16"),
        (lambda: pt.EMSA(mlp()).step(), "closure"),
        (lambda: pt.EMSA(mlp(), "large"), "'auto'"),
        (lambda: train(model := nn.Sequential(nn.LSTM(4, 1)), pt.EMSA(model), x, y, 1), "one tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()


def strong_regulariser(named):
    return sum(parameter.square().sum() for parameter in named.values())


PUBLISHED = [pt.EMSA, functools.partial(pt.MSA, regularizer=strong_regulariser), pt.GradientMSA]


@pytest.mark.parametrize("make", PUBLISHED)
def test_another_optimizers_option_in_a_group_is_refused_by_name(make):
    model = mlp()
    for name, value in {"betas": (0.9, 0.99), "eps": 1e-8, "rho": 3.0, "lr": -1}.items():
        with pytest.raises(ValueError, match=name):
            make(model, params=[{"params": model.parameters(), name: value}])
    make(model, params=[{"params": model.parameters(), "name": "all", "maximize": False}])


def test_maximize_is_honoured_or_refused():
    (x, y), model, twin = regression(), mlp(), mlp()
    train(model, pt.GradientMSA(model, params=[{"params": model.parameters(), "maximize": True}]), x, y, 3)
    train(twin, pt.GradientMSA(twin), x, y, 3, lambda output, target: -F.mse_loss(output, target))
    assert_same(model, twin)
    with pytest.raises(ValueError, match="maximize"):
        pt.MSA(model, params=[{"params": model.parameters(), "maximize": True}])
    (optimizer := pt.EMSA(model)).param_groups[0]["maximize"] = True
    with pytest.raises(ValueError, match="maximize"):
        train(model, optimizer, x, y, 1)


@pytest.mark.parametrize("make", PUBLISHED)
def test_a_tensor_as_the_rate_is_followed_and_stays_that_tensor(make):
    model, twin, rate = network(1), network(1), torch.tensor(1.0)
    optimizer = make(model, lr=rate)
    rate.fill_(0.25)
    pt.fit(model, regression(16), optimizer=optimizer, steps=3, schedule="warmup-decay")
    pt.fit(twin, regression(16), optimizer=make(twin, lr=0.25), steps=3, schedule="warmup-decay")
    assert_same(model, twin)
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate == 0.25


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("make", PUBLISHED)
@pytest.mark.parametrize("first", [True, False])
def test_layers_with_no_inputs_or_no_outputs(make, first):
    def forward(self, x):
        empty = self.none_out(x) if first else x[:, :0]
        output = self.main(x) + self.none_in(empty)
        return output if first else torch.cat([output, self.none_out(output.expand(-1, 4))], 1)

    model = Wired(forward, none_out=nn.Linear(4, 0), none_in=nn.Linear(0, 1), main=nn.Linear(4, 1))
    options = {} if make is pt.GradientMSA else {"stages": list(model.children()), "lr": 0.2}
    x, y = regression(16)
    losses = train(model, make(model, **options), x, y + 2, 4)
    assert losses[-1] < losses[0]
    assert model.none_in.bias > 0


@pytest.mark.parametrize("make", PUBLISHED)
def test_a_lazy_model_is_refused_until_it_has_run_and_fit_runs_it(make):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
    with pytest.raises(ValueError, match="run one batch"):
        make(model)
    run = pt.fit(model, regression(), optimizer=functools.partial(make, lr=0.1), val=regression(), steps=3)
    assert run.history["loss"][-1] < run.history["loss"][0]
    assert model[1].num_batches_tracked == run.best_step


def test_a_parameter_outside_the_model_is_trained_or_refused():
    (x, y), model, offset = regression(), mlp(), nn.Parameter(torch.zeros(()))
    with pytest.raises(ValueError, match="outside the model"):
        (optimizer := pt.EMSA(model)).add_param_group({"params": offset})
    assert len(optimizer.param_groups) == 1
    (optimizer := pt.GradientMSA(model, 0.0)).add_param_group({"params": offset, "lr": 0.5})
    train(model, optimizer, x, y, 1, lambda output, target: F.mse_loss(output + offset, target))
    torch.testing.assert_close(offset, (y - model(x)).mean())


def test_state_dict_hooks_see_and_restore_all_of_the_state():
    optimizer, resumed, seen = pt.EMSA(model := network(1)), pt.EMSA(network(1)), []
    train(model, optimizer, *regression(16), 2)
    plain = optimizer.state_dict()
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    assert optimizer.state_dict() == {"wrapped": plain}
    resumed.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    resumed.register_load_state_dict_post_hook(lambda loaded: seen.append((loaded.steps, loaded.rho)))
    resumed.load_state_dict(optimizer.state_dict())
    assert seen == [(2, optimizer.rho)]


@pytest.mark.parametrize(("weight", "cause"), [(math.nan, "weights are NaN"), (1e200, "overflows"), (1, "the data")])
def test_a_long_run_of_skips_blames_the_data_only_if_the_weights_are_sound(weight, cause):
    (x, y), model = regression(4), nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1))
    nn.init.constant_(model[0].weight, weight)
    with pytest.raises(FloatingPointError, match=cause) as error:
        train(model, pt.EMSA(model), x, y * (math.nan if weight == 1 else 1), 50)
    assert ("data" in str(error.value)) == (weight == 1)
