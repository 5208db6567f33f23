import copy
import itertools
import math
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from problems import Wired, flat, mlp, regression
from torch import nn

import pontryagin as pt
from pontryagin.analysis.flat_loss import FlatLoss


class SlightlyWrong(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 1.01 * gradient


def with_wrong_backward():
    return nn.Sequential(nn.Linear(4, 8), Wired(lambda _, x: SlightlyWrong.apply(x)), nn.ReLU(), nn.Linear(8, 1))


@pytest.mark.parametrize("scale", [1e-9, 1, 1e6])
def test_a_backward_pass_that_is_one_per_cent_wrong_is_caught(scale):
    check = pt.analysis.check_gradients(with_wrong_backward(), *regression(), lambda a, b: scale * F.mse_loss(a, b))
    assert not check.ok
    assert check.failed == ["0.weight", "0.bias"]
    assert check.errors["0.weight"] == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("start", ["zeros", "normal"])
def test_no_false_alarm_at_kinks_or_under_dropout(start):
    hidden = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())
    model = pt.initialise(nn.Sequential(hidden, nn.MaxPool1d(2), nn.Linear(16, 1)), start, bias=0)
    x, y = regression(256)
    assert pt.analysis.check_gradients(model, x.round(), y).ok


@pytest.mark.parametrize("width", [2, 8])
def test_curvature_against_a_dense_hessian(width):
    model, data = mlp(width=width), regression()
    function = FlatLoss(model, *data, "mse")
    assert function(function.weights).item() == pytest.approx(F.mse_loss(model(data[0]), data[1]).item())
    exact = torch.linalg.eigvalsh(torch.autograd.functional.hessian(function, function.weights)).tolist()
    found = pt.analysis.curvature(model, *data)
    assert (found.smallest, found.largest) == pytest.approx((exact[0], exact[-1]), abs=1e-4 * exact[-1])
    assert found.verdict == "not a stationary point"


@pytest.mark.parametrize("size", [2, 1_000_000])
@pytest.mark.parametrize(
    ("ends", "verdict"), [((1, 3), "minimum"), ((-1, 3), "saddle"), ((-3, -1), "maximum"), ((0, 0), "flat")]
)
def test_each_verdict(ends, verdict, size):
    bends = torch.cat([torch.tensor(ends), torch.full((size - 2,), sum(ends) / 2)])
    model = Wired(lambda self, _: (bends * self.w**2).sum() / 2, w=nn.Parameter(torch.zeros(size)))
    found = pt.analysis.curvature(model, torch.zeros(1), torch.zeros(1), lambda value, _: value)
    assert (found.smallest, found.largest, found.verdict) == (pytest.approx(ends[0]), pytest.approx(ends[1]), verdict)


def test_lesion_and_reorder_against_rebuilt_models():
    model, (x, y) = pt.resnet_mlp(4, 1, 8, 3), regression()

    def loss_of(*order):
        return pytest.approx(F.mse_loss(nn.Sequential(*(model[i] for i in (0, *order, 4)))(x), y).item())

    cut, swapped = pt.analysis.lesion(model, x, y), pt.analysis.reorder(model, x, y)
    assert cut.without == {"1": loss_of(2, 3), "2": loss_of(1, 3), "3": loss_of(1, 2)}
    assert (cut.intact, cut.by_count[3]) == (loss_of(1, 2, 3), loss_of())
    assert swapped.swapped == {("1", "2"): loss_of(2, 1, 3), ("2", "3"): loss_of(1, 3, 2)}
    assert list(pt.analysis.lesion(model, x, y, blocks=["2"]).without) == ["2"]
    with pytest.raises(ValueError, match="keep its input's shape"):
        pt.analysis.lesion(model, x, y, blocks=["0"])


def test_path_gradients_against_all_paths(float64):
    model, (x, y) = pt.resnet_mlp(4, 1, 3, 4), regression(1)
    states = [model[: n + 1](x)[0] for n in range(5)]
    jacobians = [0.5 * torch.func.jacrev(model[n + 1].branch)(states[n]) for n in range(4)]
    top = torch.func.grad(lambda state: F.mse_loss(model[5](state), y[0]))(states[4])
    norms = {length: [] for length in range(5)}
    for path in itertools.product([False, True], repeat=4):
        gradient = top
        for jacobian in reversed(list(itertools.compress(jacobians, path))):
            gradient = gradient @ jacobian
        norms[sum(path)].append(gradient.norm().item())
    found = pt.analysis.path_gradients(model, x, y)
    assert found.counts == [1, 4, 6, 4, 1]
    assert found.mean_norms == pytest.approx([fmean(same) for same in norms.values()])
    assert found.shares == pytest.approx([sum(same) / sum(map(sum, norms.values())) for same in norms.values()])


def test_gradient_correlation_of_a_known_wave(float64):
    model = Wired(lambda _, x: torch.sin(40 * math.pi * x))
    found = pt.analysis.gradient_correlation(model, torch.zeros(1), torch.ones(1), points=401)
    torch.testing.assert_close(found.slopes[0], 40 * math.pi * torch.cos(40 * math.pi * torch.linspace(0, 1, 401)))
    assert found.autocorrelation[0][[1, 5, 10]].tolist() == pytest.approx([math.cos(math.pi / 10), 0, -1], abs=0.03)


def test_stage_health_against_the_trajectory():
    model, (x, y) = pt.resnet_mlp(4, 1, 8, 2, activation="relu"), regression()
    model[1].branch[0].bias.data[:2] = -50
    model[1].branch[0].bias.data[2:] = 1
    sweep, stages = pt.trajectory(model, x, y), pt.analysis.stage_health(model, x, y)
    F.mse_loss(model(x), y).backward()
    for n, stage in enumerate(stages):
        sizes = [part[n + 1].square().mean().sqrt().item() for part in (sweep.states, sweep.costates)]
        slope = torch.cat([p.grad.flatten() for p in model[n].parameters()]).norm().item()
        assert [stage.state_size, stage.costate_size, stage.gain] == pytest.approx([*sizes, slope], rel=1e-4)
    assert stages[1].dead == 0.25


def test_the_model_is_left_as_it_was():
    blocks = [
        pt.Residual(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout(), nn.Linear(4, 4))) for _ in range(2)
    ]
    model, data = nn.Sequential(*blocks, nn.Linear(4, 1)), regression()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for instrument in (pt.inspect, pt.analysis.check_gradients, pt.analysis.curvature):
        instrument(model, *data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(m.training and "forward" not in vars(m) and not m._forward_hooks for m in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.fixture(scope="module")
def healthy():
    torch.manual_seed(0)
    pt.fit(model := pt.resnet_mlp(4, 1, 16, 3, activation="relu"), regression(512), steps=200)
    return model


def findings(model, **options):
    return "\n".join(pt.inspect(model, *(part.double().numpy() for part in regression(seed=1)), **options).findings)


def test_a_healthy_network_has_no_findings(healthy):
    assert findings(healthy).startswith("No fault")


def test_planted_faults_are_found(healthy):
    idle = [pt.Residual(pt.initialise(nn.Linear(16, 16), "zeros")) for _ in range(3)]
    assert findings(nn.Sequential(*healthy[:2], *idle, *healthy[2:])).startswith("Blocks 2 to 4 can go at no cost")
    dead = copy.deepcopy(healthy)
    dead[2].branch[0].bias.data[:12] = -100
    assert "dead in layer 2." in findings(dead)
    assert "saturated in layers 1 and 2" in findings(pt.initialise(pt.resnet_mlp(4, 1, 8, 2), "normal", bias=10.0))
    assert "Costates vanish below layer" in findings(pt.resnet_mlp(4, 1, 8, 12, activation=nn.Sigmoid, skip=False))
    assert "wrong from 0." in findings(with_wrong_backward())
    assert "constant guess" in findings(mlp())
    assert "memorises" in findings(mlp(), history={"step": list(range(30)), "loss": [1.0] + [0.0] * 29})
    dead[0].weight.data[0] = math.nan
    assert findings(dead) == "Weights are NaN or infinite in 0.weight."


def test_a_saddle_is_found():
    model, x = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 1, bias=False)), regression()[0]
    report = pt.inspect(pt.initialise(model, "zeros"), x, x.sum(1))
    assert "near a saddle" in str(report)
    assert not flat(model).any()
