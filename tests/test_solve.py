import copy
import importlib
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit
from torch import nn

import pontryagin as pt
from pontryagin.control.precision import Widening
from pontryagin.control.terms import as_terms
from pontryagin.errors import InputError
from pontryagin.training import solver
from pontryagin.training.collocation import Survey
from pontryagin.training.sampling import PointCount, pick, pick_rows
from pontryagin.training.sharpening import sharpen
from pontryagin.training.storage import load_checkpoint

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(autouse=True)
def short_warm_start(monkeypatch):
    monkeypatch.setattr(solver, "_WARM_STEPS", 20)


def network(width=10):
    return nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def unit_interval(count):
    return torch.rand(count, 1)


def oscillator(model):
    """u'' = −9u with u(0) = 0 and u(1) = sin 3."""
    ends = torch.tensor([[0.0], [1.0]])
    return lambda x: {"equation": slope(slope(model(x), x), x) + 9 * model(x), "ends": model(ends) - (3 * ends).sin()}


def solve_oscillator(model, **options):
    return pt.solve(model, oscillator(model), points=unit_interval, **{"steps": 200} | options)


def error(model):
    x = torch.linspace(0, 1, 200, dtype=torch.float64)[:, None]
    return (model(x) - (3 * x).sin()).abs().max().item()


def same_weights(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


def test_an_equation_is_solved_to_the_tolerance(tmp_path):
    model = network()
    run = solve_oscillator(model, tolerance=1e-8, monitor=lambda: error(model))
    assert run.stop_reason == "tolerance"
    assert run.history["monitor"][run.best_step - 1] == error(model) < 1e-7
    x = unit_interval(2000).requires_grad_()
    fresh = oscillator(model)(x)["equation"].square().mean().sqrt().item()
    assert run.residuals["equation"] == pytest.approx(fresh, rel=0.3)
    assert len(run.plot(tmp_path / "solve.png").axes) == 4
    assert all(parameter.grad is None for parameter in model.parameters())


def test_only_a_residual_that_is_out_of_reach_gets_a_warm_start():
    for size, first in ((0.1, "coupled-emsa"), (30, "fast-emsa")):
        model = network()
        run = pt.solve(model, lambda x, model=model, size=size: model(x) - size * x, points=unit_interval, steps=2)
        assert run.history["method"] == [first, "coupled-emsa"]


@pytest.mark.parametrize(("frequency", "gains"), [(1, {1, 2}), (25, {4})])
def test_input_layers_are_scaled_to_the_waves_of_the_residual(frequency, gains):
    model, x = network(16), (2 * unit_interval(128) - 1).requires_grad_()
    before = copy.deepcopy(model)
    sharpen(pt.CoupledEMSA(model), lambda: {"": slope(slope(model(x), x), x) - frequency**2 * (frequency * x).sin()})
    assert {gain for gain in gains if torch.equal(model[0].weight, gain * before[0].weight)}
    assert same_weights(model[2:], before[2:])


def test_output_layers_are_not_scaled():
    x, line = unit_interval(128), nn.Linear(1, 1)
    heads = nn.ModuleList([nn.Linear(1, 16), nn.Linear(16, 1), nn.Linear(16, 1)])
    before, y = copy.deepcopy([line, heads[2]]), 4 * line(x).detach()
    sharpen(pt.CoupledEMSA(line), lambda: {"": line(x) - y})
    sharpen(pt.CoupledEMSA(heads), lambda: {"": heads[2](heads[0](x).tanh()) - 50 * (25 * x).sin()})
    assert all(map(same_weights, [line, heads[2]], before))


def test_a_scale_at_which_the_residuals_fail_is_passed_over():
    model, x = network(), unit_interval(128)
    before = copy.deepcopy(model)
    limit = 1.5 * before[0].weight.norm().detach()
    root = lambda: torch.linalg.cholesky((limit - model[0].weight.norm()).view(1, 1))  # noqa: E731
    sharpen(pt.CoupledEMSA(model), lambda: {"": root() * model(x) - (25 * x).sin()})
    assert same_weights(model, before)


def largest_gap(model, truth):
    x = torch.linspace(0, 1, 200)[:, None]
    return (model(x) - truth(x)).abs().max().item()


def many_rows(model, x, y):
    points, end = x.clone().requires_grad_(), torch.zeros(1, 1)
    return {
        "table": lambda: (model(x) - y) / y.std(),
        "equation": lambda: {"law": slope(model(points), points) - 2 * (2 * x).cos(), "start": model(end)},
        "a length that is written out": lambda: model(x).reshape(3000) - y[:, 0],
    }


@pytest.mark.parametrize("case", ["table", "equation", "a length that is written out"])
def test_a_step_takes_a_part_of_many_fixed_rows(case):
    model, x = network(), unit_interval(3000)
    computed = []
    model[2].register_forward_hook(lambda _, __, output: computed.append(len(output)))
    run = pt.solve(model, many_rows(model, x, (2 * x).sin())[case], tolerance=1e-6, steps=60)
    assert max(filter(None, run.history["rows"])) < 300
    assert (computed.count(3000) == 1) == (case != "a length that is written out")
    whole = as_terms(many_rows(model, x, (2 * x).sin())[case]())
    assert run.residuals == pytest.approx(
        {name: t.square().mean().sqrt().item() for name, t in whole.items()}, rel=1e-5
    )
    assert largest_gap(model, lambda x: (2 * x).sin()) < 2e-5


def test_rows_that_are_tied_together_are_all_computed():
    model, x = nn.Linear(1, 1), unit_interval(3000)
    y, computed = 3 * x + 1, []
    model.register_forward_hook(lambda _, __, output: computed.append(len(output)))
    pt.solve(model, lambda: (u := model(x)) - u.mean() - (y - y.mean()), tolerance=1e-9)
    assert computed.count(3000) == len(computed) - 1  # The one is the check.
    assert model.weight.item() == pytest.approx(3)


@pytest.mark.parametrize("tie", ["a mean that starts at 0", "a buffer that is written"])
def test_rows_that_are_tied_only_once_the_weights_move_are_all_computed(tie):
    model, x, held = nn.Linear(1, 1), unit_interval(3000), torch.zeros(3000, 1)
    nn.init.zeros_(model.weight)

    def residuals():
        if tie == "a mean that starts at 0":
            return (u := model(x)) - u.mean() - 3 * (x - x.mean())
        held[:] = model(x).detach()
        return model(x) - 3 * x + 0.1 * (held - 3 * x)

    run = pt.solve(model, residuals, tolerance=1e-9, steps=30)
    assert run.stop_reason == "tolerance"
    assert residuals().abs().max() < 1e-8


def test_rows_that_the_function_converts_and_keeps_stay_whole():
    model, x = nn.Linear(1, 1), unit_interval(3000)
    data = SimpleNamespace(x=x, y=3 * x)

    def residuals():
        data.x = data.x.detach().requires_grad_()
        data.y = data.y.to(u := model(data.x))
        return u - data.y

    pt.solve(model, residuals, steps=2)
    assert len(data.x) == len(data.y) == 3000


def test_a_tolerance_is_met_on_all_fixed_rows():
    model, x = nn.Linear(2, 1), torch.cat([unit_interval(20000), torch.zeros(20000, 1)], 1)
    x[0, 1] = 1  # Only this row tells the second weight.
    y = x.sum(1, keepdim=True)
    run = pt.solve(model, lambda: model(x) - y, tolerance=1e-6, steps=12)
    assert (run.stop_reason == "tolerance") == (run.residuals["residual"] <= 1e-6)


def test_the_report_computes_each_long_term_about_once():
    model, x, computed = nn.Linear(1, 1), unit_interval(30000), []
    model.register_forward_hook(lambda _, __, output: computed.append(len(output)))
    terms = {"a": (x, x.sin()), "b": (x[:20000], x[:20000].cos())}
    run = pt.solve(model, lambda: {name: model(x) - y for name, (x, y) in terms.items()}, steps=1)
    assert computed.count(20000) == 1
    assert run.residuals == pytest.approx(
        {n: (model(x) - y).norm().item() / len(x) ** 0.5 for n, (x, y) in terms.items()}
    )


def test_a_checkpoint_carries_on_after_a_row_is_added(tmp_path):
    model, x = nn.Linear(1, 1), unit_interval(3001)
    y = x + torch.randn(3001, 1).sign()
    pt.solve(model, lambda: model(x[:3000]) - y[:3000], steps=2, checkpoint=tmp_path / "solve.ckpt")
    run = pt.solve(model, lambda: model(x) - y, steps=4, checkpoint=tmp_path / "solve.ckpt")
    assert run.history["rows"][2:] == [128, 128]


def test_parts_of_noisy_rows_end_at_the_least_squares_of_them_all():
    model, x = nn.Linear(4, 1), torch.randn(3000, 4)
    y = x.sum(1, keepdim=True) + torch.randn(3000, 1)
    run = pt.solve(model, lambda: model(x) - y, steps=200)
    truth = torch.linalg.lstsq(torch.cat([x, torch.ones(3000, 1)], 1), y).solution[:, 0]
    assert (run.stop_reason, run.history["rows"][1], run.history["rows"][-1]) == ("converged", 128, 3000)
    torch.testing.assert_close(torch.cat([model.weight[0], model.bias]), truth)


def test_rows_are_picked_evenly_unless_their_term_has_a_weight():
    survey = Survey(None, {"skewed": (torch.arange(4000) < 400).double()[:, None]}, {})
    even, swayed = (pick_rows(survey, weights, {4000: 300}, {"skewed": 4000}) for weights in ({}, {"skewed": 1}))
    assert even.terms["skewed"].mean() == pytest.approx(0.1, abs=0.04)
    assert swayed.terms["skewed"].mean() == (swayed.rows[4000] < 400).double().mean() > 0.7


def test_a_long_condition_beside_fresh_points_resumes_exactly(tmp_path):
    model, x = network(), unit_interval(2500) / 10
    whole, fresh = copy.deepcopy(model), copy.deepcopy(model)

    def solve(model, **options):
        def residuals(t):
            return {
                "law": slope(model(t), t) - t.cos(),
                "early": model(x) - x.sin(),
                "few": model(x[:300]) - x[:300].sin(),
            }

        torch.manual_seed(1)
        return pt.solve(model, residuals, points=unit_interval, **options)

    assert max(solve(whole, steps=12).history["rows"]) == 3 * 128
    solve(model, steps=5, checkpoint=tmp_path / "solve.ckpt")
    solve(fresh, steps=12, checkpoint=tmp_path / "solve.ckpt")
    assert same_weights(fresh, whole)
    assert largest_gap(whole, torch.sin) < 1e-4


def test_one_term_on_fresh_points_is_minimised_as_it_stands():
    c = nn.Parameter(torch.tensor(1.0))
    pt.solve(c, lambda x: c * x**4 - 1, points=unit_interval, steps=40)
    assert c.item() == pytest.approx(9 / 5, rel=0.15)


def test_a_float32_program_gets_full_accuracy_and_is_told_how_to_keep_it():
    torch.set_default_dtype(torch.float32)
    model = network()
    with pytest.warns(UserWarning, match=r"x\.double\(\)"):
        solve_oscillator(model, tolerance=3e-9, steps=50)
    assert error(model) < 1e-8
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("built_beforehand", [False, True])
def test_a_derivative_at_float32_points_is_whole_and_not_rounded(built_beforehand):
    x = torch.tensor([[1.0], [2.0]], dtype=torch.float32, requires_grad=True)
    square = x * x
    with Widening():
        found = slope(x[:, :1] / 3 + (square if built_beforehand else x * x), x)
    assert found[:, 0].tolist() == pytest.approx([7 / 3, 13 / 3], rel=1e-6 if built_beforehand else 1e-15)


def test_widening_keeps_writes_views_and_gradients_on_the_original():
    x, table = torch.ones(3, dtype=torch.float32, requires_grad=True), torch.zeros(2, 2, dtype=torch.float32)
    with Widening():
        table[0].fill_(1)
        table.unbind()[1].fill_(2)
        table += 1
        third = x / 3
        assert slope(third, x).tolist() == pytest.approx([1 / 3] * 3)
    assert table.tolist() == [[2, 2], [3, 3]]
    assert third[0].item() == 1 / 3


def test_a_refused_solve_leaves_the_model_as_it_came():
    model = network().float()
    before = copy.deepcopy(model)
    with pytest.raises(InputError, match="'edge' is NaN"):
        pt.solve(model, lambda x: {"fit": model(x), "edge": model(x) * math.nan}, points=unit_interval)
    with pytest.raises(InputError, match=r"points\(128\) must give"):
        pt.solve(model, model, points=lambda n: torch.rand(5, 1))
    with pytest.raises(TypeError, match="points must be a function"):
        pt.solve(model, model, points=torch.rand(5, 1))
    with pytest.raises(ValueError, match="max_seconds"):
        pt.solve(model, model, points=unit_interval, max_seconds=0)
    assert model[0].weight.dtype == torch.float32
    assert same_weights(model, before)


def test_two_networks_and_a_coefficient_in_small_units():
    sine, cosine, c = network(6), network(6), nn.Parameter(torch.tensor(1e-6))
    t = torch.linspace(0, 1, 9)[:, None]

    def residuals(x):
        u, v = sine(x), cosine(x)
        return [slope(u, x) - 1e6 * c * v, slope(v, x) + 1e6 * c * u, sine(t) - (2 * t).sin()]

    run = pt.solve({"sine": sine, "cosine": cosine, "c": c}, residuals, points=unit_interval, steps=80, tolerance=1e-7)
    assert run.coefficients["c"].item() == c.item() == pytest.approx(2e-6, rel=1e-6)


@pytest.mark.parametrize("fresh_points", [True, False])
def test_noisy_readings_give_the_estimate_and_error_of_the_exact_solution(fresh_points):
    model, t, fixed = network(8), torch.linspace(0, 2, 30)[:, None], torch.linspace(0, 2, 80)[:, None]
    model.rate, y = nn.Parameter(torch.tensor(1.0)), (-2 * t).exp() + 0.05 * torch.randn(30, 1)

    def residuals(x=fixed.requires_grad_()):  # noqa: B008
        return {"law": slope(model(x), x) + model.rate * model(x), "start": model(t[:1]) - 1, "data": model(t) - y}

    run = pt.solve(model, residuals, points=(lambda n: 2 * torch.rand(n, 1)) if fresh_points else None, steps=300)
    (rate,), ((variance,),) = curve_fit(lambda t, rate: np.exp(-rate * t), t[:, 0].numpy(), y[:, 0].numpy())
    assert run.stop_reason == "converged"
    assert model.rate.item() == pytest.approx(rate, abs=0.02 * variance**0.5)
    assert run.standard_errors["rate"].item() == pytest.approx(variance**0.5, rel=0.02)
    assert run.noise["data"] == pytest.approx((y - (-rate * t).exp()).norm().item() / 29**0.5, rel=0.01)


def test_a_formula_gets_scipys_coefficients_and_errors():
    x, b = torch.linspace(100, 800, 15), nn.Parameter(torch.tensor([500.0, 1e-4]))
    y = 240 * (1 - (-5e-4 * x).exp()) + 0.1 * torch.randn(15)
    run = pt.solve({"b": b}, lambda: b[0] * (1 - (-b[1] * x).exp()) - y)
    values, covariance = curve_fit(lambda x, a, k: a * (1 - np.exp(-k * x)), x.numpy(), y.numpy(), [240, 5e-4])
    assert run.stop_reason == "converged"
    assert b.tolist() == pytest.approx(values, rel=1e-6)
    assert run.standard_errors["b"].tolist() == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-4)


def test_two_instruments_are_weighted_by_their_noise():
    c = nn.Parameter(torch.tensor(0.0))
    fine, coarse = 1 + 0.01 * torch.randn(50), 1 + torch.randn(80)
    run = pt.solve({"c": c}, lambda: {"fine": c - fine, "coarse": c - coarse})
    precisions = [len(readings) / readings.var().item() for readings in (fine, coarse)]
    spread = sum(precisions) ** -0.5
    assert c.item() == pytest.approx(np.average([fine.mean(), coarse.mean()], weights=precisions), abs=0.05 * spread)
    assert run.standard_errors["c"].item() == pytest.approx(spread, rel=0.02)


def test_coefficients_that_the_readings_cannot_separate_have_infinite_errors():
    x, b = torch.linspace(0, 1, 20), nn.Parameter(torch.ones(3))
    y = 2 * x + 0.1 * torch.randn(20)
    errors = pt.solve({"b": b}, lambda: b[0] * b[1] * x + b[2] - y).standard_errors["b"]
    assert errors.isinf().tolist() == [True, True, False]


def test_ctrl_c_returns_the_best_weights():
    model, seen = network(), []

    def monitor():
        seen.append(copy.deepcopy(model))
        if len(seen) == 15:
            nn.init.normal_(model[2].weight)
        if len(seen) == 16:
            raise KeyboardInterrupt
        return 0.0

    run = solve_oscillator(model, monitor=monitor)
    assert run.stop_reason == "interrupted"
    assert 2 < run.best_step < 16
    assert same_weights(model, seen[run.best_step - 1])


def test_a_second_solve_does_no_harm_and_the_clock_stops_it():
    model = network()
    solve_oscillator(model, tolerance=1e-6)
    before = error(model)
    assert solve_oscillator(model, steps=3).history["loss"][-1] < 1e-10
    assert solve_oscillator(model, max_seconds=1e-9).stop_reason == "max_seconds"
    assert error(model) < 3 * before


def test_weights_that_overflow_at_fresh_points_give_way_to_the_best():
    model, steps = network(), []

    def residuals(x):
        return oscillator(model)(x)["equation"] + model(x) * (math.nan if model[4].bias > 1e3 else 0)

    step = pt.CoupledEMSA.step

    def spoiled(self, function):
        steps.append(step(self, function))
        if len(steps) == 3:
            nn.init.constant_(model[4].bias, 1e4)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pt.CoupledEMSA, "step", spoiled)
        run = pt.solve(model, residuals, points=unit_interval, steps=12)
    assert run.stop_reason == "steps"
    assert run.best_step > 4


def test_a_checkpoint_carries_on_exactly_and_only_for_its_own_problem(tmp_path):
    model, path = network(), tmp_path / "solve.ckpt"
    whole, fresh, other = (copy.deepcopy(model) for _ in range(3))
    torch.manual_seed(1)
    solve_oscillator(whole, steps=9)
    torch.manual_seed(1)
    solve_oscillator(model, steps=5, checkpoint=path)
    run = solve_oscillator(fresh, steps=9, checkpoint=path)
    assert run.history["step"] == list(range(1, 10))
    assert same_weights(fresh, whole)
    before = copy.deepcopy(other)
    with pytest.raises(InputError, match="another model or other residuals"):
        pt.solve(other, lambda x: oscillator(other)(x) | {"ends": other(x[:2])}, points=unit_interval, checkpoint=path)
    assert same_weights(other, before)
    with pytest.raises(InputError, match="another model"):
        solve_oscillator(network(5), checkpoint=path)


def test_under_a_memory_limit_it_takes_fewer_points_and_then_fast_emsa():
    run = solve_oscillator(model := network(), max_memory=4e5, tolerance=1e-6)
    assert 2 * 8 * max(run.history["rows"][1:]) * sum(p.numel() for p in model.parameters()) < 4e5
    assert error(model) < 1e-5
    run = pt.solve(model := network(), lambda x: model(x) - x, points=unit_interval, max_memory=1e3, steps=3)
    assert set(run.history["method"]) == {"fast-emsa"}
    assert run.residuals["residual"] < 0.1


def test_fast_emsa_takes_over_from_coupled_steps_that_are_slow_and_gain_nothing(monkeypatch):
    clock, model, step = [0.0], network(), pt.CoupledEMSA.step

    def slow(self, residuals):
        clock[0] += 100
        step(self, residuals)
        self.promised_fall = 1.0
        nn.init.constant_(model[4].bias, clock[0])

    def residuals(x):
        clock[0] += 1
        return model(x) - x

    monkeypatch.setattr(solver, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(pt.CoupledEMSA, "step", slow)
    run = pt.solve(model, residuals, points=unit_interval, max_seconds=400)
    assert run.history["method"][:4] == ["coupled-emsa"] * 3 + ["fast-emsa"]
    assert run.stop_reason == "max_seconds"


@pytest.fixture
def dde(monkeypatch):
    monkeypatch.setenv("DDE_BACKEND", "pytorch")
    dde = pytest.importorskip("deepxde")
    before = dde.config.default_float()
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(0)
    yield dde
    dde.config.set_default_float(before)


def test_the_inverse_deepxde_example(dde, capsys):
    importlib.import_module("with_deepxde").main()
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(0.1, rel=1e-4)


def test_a_forward_deepxde_problem_with_a_known_field_and_a_flux(dde):
    line = dde.geometry.Interval(0, 1)
    conditions = [
        dde.icbc.DirichletBC(line, lambda _: 0, lambda x, _: x[0] == 0),
        dde.icbc.NeumannBC(line, lambda x: 3 * np.cos(3 * x), lambda x, _: x[0] == 1),
    ]
    known = {"auxiliary_var_function": lambda x: 9 * np.sin(3 * x)}
    data = dde.data.PDE(line, lambda x, u, f: dde.grad.hessian(u, x) + f, conditions, num_boundary=2, **known)
    model = dde.Model(data, dde.nn.FNN([1, 10, 10, 1], "tanh", "Glorot normal"))
    run = pt.solve(**pt.from_deepxde(model), tolerance=1e-5, steps=100)
    assert list(run.residuals) == ["equation 0", "DirichletBC 0", "NeumannBC 1"]
    assert error(model.net) < 1e-4
    with pytest.raises(InputError, match="takes a deepxde"):
        pt.from_deepxde(model.net)
    assert pt.from_deepxde(model, rate := dde.Variable(1.0))["model"]["variable 0"] is rate
    data.bcs.append(dde.icbc.PointSetBC(np.zeros((9, 1)), np.zeros((9, 1)), batch_size=3))
    with pytest.raises(InputError, match="batch_size"):
        pt.from_deepxde(model)


def test_points_gather_where_the_residual_is_and_grow_when_the_fit_bends():
    pool = torch.linspace(0, 1, 1000)[:, None]
    picked = pick(Survey(pool, {"spike": (pool > 0.9).double(), "edge": 9 - pool}, {}), {}, 50, ["spike"]).points
    assert 0.6 < (picked > 0.9).double().mean() < 1
    honest, bending, free = PointCount(100), PointCount(100), PointCount(100)
    for step in range(40):
        for count, promised, leverage in ((honest, 0.5, 0.1), (bending, 0.9999, 0.1), (free, 0.5, 90 / free.count)):
            count.observe(0.5**step, promised)
            count.adapt(leverage, did_harm=True, most=300)
    assert (honest.count, bending.count) == (100, 300)
    assert 180 < free.count < 220


def released_problem(**options):
    model, t = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.linspace(0, 1, 5)[:, None]
    model.rate = nn.Parameter(torch.tensor(1.0))

    def residuals(x):
        return {"law": slope(model(x), x) + model.rate * model(x), "readings": model(t) - (-2 * t).exp()}

    return pt.solve(model, residuals, points=unit_interval, **options)


def test_a_released_checkpoint_carries_on(tmp_path):
    path = shutil.copy(Path(__file__).parent / "released" / "solve.safetensors", tmp_path)
    then = load_checkpoint(path)["solve"]["run"]["history"]["loss"]
    run = released_problem(steps=25, checkpoint=path)
    assert run.history["loss"][:5] == then
    assert max(run.history["loss"][5:]) < 2 * then[-1]
    assert run.coefficients["rate"].item() == pytest.approx(2, rel=1e-4)


def test_a_released_checkpoint_of_whole_rows_carries_on(tmp_path):
    path = shutil.copy(Path(__file__).parent / "released" / "solve-rows.safetensors", tmp_path)
    model, x = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.linspace(0, 1, 1100)[:, None]
    then = load_checkpoint(path)["solve"]["run"]["history"]["loss"]
    losses = pt.solve(model, lambda: model(x) - x.square(), steps=8, checkpoint=path).history["loss"]
    assert losses[:4] == then
    assert losses[3:] == sorted(losses[3:], reverse=True)
    assert losses[-1] < then[-1] / 10
