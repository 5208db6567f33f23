"""The Jacobian from states and costates against autograd's, and the solves with it against dense algebra."""

import math

import pytest
import torch
from torch import nn

from pontryagin.control.terms import as_terms
from pontryagin.curvature import columns
from pontryagin.curvature.columns import Jacobian
from pontryagin.curvature.damped import DampedSystem, rows_that_fit
from pontryagin.curvature.jacobian import jacobian_of
from pontryagin.maximisers.corrections import corrected_move

pytestmark = pytest.mark.usefixtures("float64")
ROWS = 12


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def laplacian(u, x):
    return sum(slope(slope(u, x)[:, axis], x)[:, axis] for axis in range(2))


class HiddenCube(torch.autograd.Function):
    """Its backward pass leaves the graph, so it can be neither batched nor differentiated."""

    @staticmethod
    def forward(context, x):
        context.slope = 3 * x.detach().numpy() ** 2
        return x**3

    @staticmethod
    def backward(context, gradient):
        return torch.tensor(context.slope * gradient.detach().numpy())


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))
        self.batch_norm, self.layer_norm, self.conv = nn.BatchNorm1d(2), nn.LayerNorm(5), nn.Conv1d(1, 1, 2)
        self.table = nn.Embedding(ROWS, 2)
        self.matrix, self.bias = nn.Parameter(torch.randn(2, 2)), nn.Parameter(torch.randn(2))
        self.c = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.net(x)[:, 0]


ONE_PASS = {
    "values": lambda m, x: m(x),
    "laplacian": lambda m, x: laplacian(m(x), x) + m(x) ** 2,
    "fourth order": lambda m, x: laplacian(laplacian(m(x), x), x),
    "components": lambda m, x: m.net(x) * slope(m(x), x),
    "stacked components": lambda m, x: torch.stack(m.net(x).unbind(1)),
    "complex": lambda m, x: torch.complex(*m.net(x).unbind(1)),
    "periodic": lambda m, x: m(x) - m(x + 1),
    "slice": lambda m, x: slope(m(x), x)[3:8, 0],
    "shuffle": lambda m, x: m(x).roll(5),
    "joined terms": lambda m, x: torch.cat([laplacian(m(x), x), m(x[:5])]),
    "three axes": lambda m, x: m.net(x.reshape(3, 4, 2)),
    "bare matrix": lambda m, x: slope((x @ m.matrix + m.bias).sin(), x),
    "matrix on the left": lambda m, x: (m.matrix @ x.T).sin().sum(0),
    "tied weights": lambda m, x: ((x @ m.matrix).tanh() @ m.matrix.T)[:, 0],
    "columns first in memory": lambda m, x: slope(m(x.T.contiguous().T), x),
}
BY_AUTOGRAD = {
    "coefficient": lambda m, x: m.c * laplacian(m(x), x),
    "integral": lambda m, x: m(x).mean(),
    "differences": lambda m, x: m(x).diff(),
    "periodic in one batch": lambda m, x: torch.sub(*m(x).chunk(2)),
    "faint coupling": lambda m, x: (u := m(x)) + 1e-5 * u.roll(1),
    "batch norm": lambda m, x: m.batch_norm(m.net(x)),
    "layer norm": lambda m, x: m.net[2:](m.layer_norm(m.net[0](x))),
    "convolution": lambda m, x: m.conv(m.net(x)[:, None]),
    "embedding": lambda m, x: m(m.table(torch.arange(ROWS))),
    "weight used twice, once unseen": lambda m, x: m(x) * m.net[0].weight.sum(),
    "scaled product": lambda m, x: torch.addmm(m.bias, x, m.matrix, beta=2, alpha=3),
    "opaque backward pass": lambda m, x: HiddenCube.apply(m.c * m(x)) + m.c,
}


def row_by_row(terms, parameters):
    residual = torch.cat([term.flatten() for term in terms])
    rows = [torch.autograd.grad(r, parameters, retain_graph=True, materialize_grads=True) for r in residual]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


@pytest.mark.parametrize("case", ONE_PASS | BY_AUTOGRAD)
def test_the_jacobian_is_autograds(case):
    model, x = Parts(), torch.randn(ROWS, 2, requires_grad=True)
    (term,), parameters = as_terms((ONE_PASS | BY_AUTOGRAD)[case](model, x)).values(), list(model.parameters())
    found, passes = jacobian_of([term], parameters)
    torch.testing.assert_close(found.written_out(), row_by_row([term], parameters), rtol=1e-10, atol=1e-12)
    assert (passes == 0) == (case in ONE_PASS)
    assert passes == 1 or case != "coefficient"


def test_a_wide_layers_columns_are_used_without_being_written_out(monkeypatch):
    monkeypatch.setattr("pontryagin.curvature.jacobian._MOST_WRITTEN", 0)
    monkeypatch.setattr(columns, "_COLUMNS_AT_ONCE", 150)
    monkeypatch.setattr(columns, "_BLOCK_ROWS", 8)
    model = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 2))
    x, parameters = torch.randn(30, 1, requires_grad=True), list(model.parameters())
    first = slope(model(x)[:, 0], x)  # Pairs of these strips take each route to their products.
    terms = [first, slope(first, x), torch.cat([first, model(x)], 1), model(x[:9]), model[0](x)[:, :1]]
    (found, _), truth = jacobian_of(terms, parameters), row_by_row(terms, parameters)
    assert [outer.size for outer in found.outers] == [20 * 24]
    scales, move = torch.randn(len(truth)), torch.randn(truth.shape[1])
    found.scale_rows(scales)
    truth *= scales[:, None]
    torch.testing.assert_close(found.written_out(), truth)
    torch.testing.assert_close(found.times(move), truth @ move)
    torch.testing.assert_close(found.transposed_times(scales), scales @ truth)
    torch.testing.assert_close(found.row_squares(), truth.square().sum(1))
    torch.testing.assert_close(found.lower_gram(torch.float64).tril(), (truth @ truth.T).tril())
    assert not jacobian_of([model(x) - model(x + 1e-6)], parameters)[0].outers  # Their products would cancel.


def graded(rows, columns, decades):
    """A matrix of norm 1 whose singular values span so many decades, with its singular vectors and values."""
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    values = torch.logspace(0, -decades, len(right))
    values /= values.norm()
    return left * values @ right, left, values, right


@pytest.mark.parametrize("shape", [(150, 200), (200, 150)])
@pytest.mark.parametrize("rho", [1e-4, 1e-12, 1e-19], ids=["float32", "cholesky", "qr"])
def test_a_refined_move_is_the_damped_least_squares_one(shape, rho):
    jacobian, left, values, right = graded(*shape, 12)
    residual, system = jacobian @ torch.randn(shape[1]), DampedSystem(Jacobian(jacobian), rough=True)
    truth = -(residual @ left * values / (values**2 + rho)) @ right
    system.factorise(rho)
    guess = system.refine(None, residual)
    fall = residual.square().sum() - (residual + jacobian @ truth).square().sum()
    assert system.promised_fall(guess, residual).item() == pytest.approx(fall.item(), rel=1e-4)
    for _ in range(3):
        guess = guess + system.refine(guess, residual + jacobian @ guess[: shape[1]])
    assert (guess[: shape[1]] - truth).norm() < 1e-6 * truth.norm()


@pytest.mark.parametrize("shape", [(6, 9), (9, 6)])
def test_the_inverse_and_what_is_read_from_it(shape):
    jacobian, rho, gradient = graded(*shape, 2)[0], 1e-3, torch.randn(shape[1])
    inverse, system = (
        torch.linalg.inv(jacobian.T @ jacobian + rho * torch.eye(shape[1])),
        DampedSystem(Jacobian(jacobian)),
    )
    system.factorise(rho)
    torch.testing.assert_close(system.precondition(gradient), inverse @ gradient)
    residual, covariance = torch.randn(shape[0]), jacobian @ jacobian.T + rho * torch.eye(shape[0])
    variance = residual @ torch.linalg.solve(covariance, residual) / len(residual)
    density = torch.distributions.MultivariateNormal(0 * residual, variance * covariance).log_prob(residual)
    constant = math.log(2 * math.pi * math.e / len(residual)) / 2
    torch.testing.assert_close(system.surprise(residual) + constant, -density / len(residual))
    torch.testing.assert_close(system.leverages(), (jacobian @ inverse @ jacobian.T).diagonal())
    torch.testing.assert_close(
        system.sensitivity(2), (inverse[2] @ jacobian.T, (inverse @ jacobian.T @ jacobian)[2, 2])
    )


@pytest.mark.parametrize("shape", [(300, 400), (400, 300)])
def test_rough_leverages_have_the_right_mean(shape):
    jacobian, _, values, _ = graded(*shape, 6)
    (system := DampedSystem(Jacobian(jacobian))).factorise(1e-7)
    assert system.rough_leverages().sum().item() == pytest.approx(
        (values**2 / (values**2 + 1e-7)).sum().item(), rel=0.15
    )


@pytest.mark.parametrize("weights", [5, 1000, 50_000])
def test_the_rows_that_fit_fill_the_memory(weights):
    def held(rows):
        return 2 * rows * weights + 3 * min(rows, weights) ** 2

    rows = rows_that_fit(weights, 1e7)
    assert held(rows) <= 1e7 < held(rows + 1)


def test_corrections_follow_a_curved_valley_that_the_plain_move_leaves():
    def rosenbrock(point):
        return torch.stack([100 * (point[1] - point[0] ** 2), 1 - point[0]]) / 224

    start = torch.tensor([-1.0, 1.0])
    system = DampedSystem(Jacobian(torch.autograd.functional.jacobian(rosenbrock, start)))
    system.factorise(1e-14)
    plain, corrected = (corrected_move(rosenbrock(start), system, lambda v: rosenbrock(start + v), n) for n in (0, 9))
    assert plain.move is None
    torch.testing.assert_close(start + corrected.move, torch.ones(2), atol=1e-4, rtol=0)
