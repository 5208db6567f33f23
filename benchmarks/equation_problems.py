"""Equations with known solutions, each with its network. Build them with float64 as the default dtype."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from scipy.integrate import solve_ivp
from threadpoolctl import threadpool_limits
from torch import nn

PI = math.pi


def on_one_threads_clock():
    """One thread, float64, and budgets that count this process's processor time, which other work hardly disturbs."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    torch.set_default_dtype(torch.float64)
    time.perf_counter = time.process_time
    torch.optim.SGD([torch.zeros(1)]).step()  # The first optimizer imports for seconds, which no method should pay.


@dataclass
class Equation:
    model: nn.Module
    interior: Callable  # From points that require a gradient to the terms there
    conditions: list  # Pairs of such a function and its fixed points. Each row of a term depends on one point alone.
    low: tuple
    high: tuple
    error: Callable

    def residuals(self, x):
        terms = self.interior(x)
        for condition, points in self.conditions:
            terms |= condition(points)
        return terms

    def draw(self, count):
        low, high = torch.tensor(self.low), torch.tensor(self.high)
        return low + (high - low) * torch.rand(count, len(low))


def network(*sizes):
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
    return nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.Tanh())), layers[-1])


def slopes(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)


def laplacian(values, points):
    return sum(slopes(first, points)[axis] for axis, first in enumerate(slopes(values, points)))


def grid(low, high, count):
    return torch.cartesian_prod(*(torch.linspace(a, b, count) for a, b in zip(low, high, strict=True)))


def surface(low, high, count):
    points = grid(low, high, count)
    return points[((points == torch.tensor(low)) | (points == torch.tensor(high))).any(1)]


def relative_error(model, points, truth):
    """Of the first outputs, as many as `truth` has."""
    truth = truth.reshape(len(points), -1)
    return torch.no_grad()(lambda: float((model(points)[:, : truth.shape[1]] - truth).norm() / truth.norm()))


def _sines(waves, shift, edge_count, width=32):
    """Δu + shift · u = f on [−1, 1]ᵈ, where u is a product of sines."""
    waves, low, high = PI * torch.tensor(waves), (-1.0,) * len(waves), (1.0,) * len(waves)
    model, edge = network(len(waves), width, width, width, 1), surface(low, high, edge_count)

    def exact(x):
        return torch.sin(waves * x.detach()).prod(1)

    def interior(x):
        u = model(x)[:, 0]
        forcing = (shift - waves.square().sum()) * exact(x)
        return {"equation": laplacian(u, x) + shift * u - forcing}

    scored, conditions = grid(low, high, round(1e4 ** (1 / len(waves)))), [(lambda x: {"edge": model(x)[:, 0]}, edge)]
    return Equation(model, interior, conditions, low, high, relative_error(model, scored, exact(scored)))


def poisson(width=32):
    return _sines((1.0, 1.0), 0.0, 48, width)


def helmholtz():
    return _sines((1.0, 4.0), 1.0, 64)


def kovasznay(reynolds=40):
    """Steady Navier-Stokes flow. The error is that of the velocity."""
    model, low, high = network(2, 24, 24, 24, 3), (-0.5, -0.5), (1.0, 1.5)
    rate, edge, scored = reynolds / 2 - math.hypot(reynolds / 2, 2 * PI), surface(low, high, 24), grid(low, high, 100)

    def exact(x):
        decay, angle = (rate * x[:, 0]).exp(), 2 * PI * x[:, 1]
        return torch.stack([1 - decay * angle.cos(), rate / (2 * PI) * decay * angle.sin(), (1 - decay**2) / 2], 1)

    def interior(x):
        u, v, pressure = model(x).unbind(1)
        (ux, uy), (vx, vy), (px, py) = slopes(u, x), slopes(v, x), slopes(pressure, x)
        return {
            "along": u * ux + v * uy + px - (slopes(ux, x)[0] + slopes(uy, x)[1]) / reynolds,
            "across": u * vx + v * vy + py - (slopes(vx, x)[0] + slopes(vy, x)[1]) / reynolds,
            "mass": ux + vy,
        }

    conditions = [(lambda x: {"edge": model(x) - exact(x)}, edge)]
    return Equation(model, interior, conditions, low, high, relative_error(model, scored, exact(scored)[:, :2]))


def cole_hopf(points, viscosity):
    """Burgers' solution from u = −sin πx, by the trapezoidal rule on Cole and Hopf's integral."""
    nodes, values = torch.linspace(-12, 12, 401), []
    for x, t in (part.T[..., None] for part in points.split(1024)):
        shifted = PI * (x - (4 * viscosity * t).sqrt() * nodes)
        density = torch.softmax(-nodes.square() - shifted.cos() / (2 * PI * viscosity), 1)
        values.append(-(shifted.sin() * density).sum(1))
    return torch.cat(values)


def burgers(viscosity=0.01 / PI):
    """Scored on the grid of Raissi's `burgers_shock.mat`."""
    model, x, t = network(2, 20, 20, 20, 20, 1), torch.linspace(-1, 1, 160), torch.linspace(0, 1, 48)
    edge = torch.cat([torch.stack(pair, 1) for pair in ((x, 0 * x), (0 * t - 1, t), (0 * t + 1, t))])
    scored = torch.cartesian_prod(torch.linspace(-1, 1, 256), torch.linspace(0, 0.99, 100))

    def interior(x):
        u = model(x)[:, 0]
        ux, ut = slopes(u, x)
        return {"equation": ut + u * ux - viscosity * slopes(ux, x)[0]}

    conditions = [(lambda x: {"edge": model(x)[:, 0] + torch.sin(PI * x[:, 0])}, edge)]
    error = relative_error(model, scored, cole_hopf(scored, viscosity))
    return Equation(model, interior, conditions, (-1.0, 0.0), (1.0, 1.0), error)


def diffusivity():
    """Finds c = 1 in a forced heat equation, starting from 2, from readings on the edge. The error is that of c."""
    model, low, high = network(2, 32, 32, 32, 1), (-1.0, 0.0), (1.0, 1.0)
    model.c, edge = nn.Parameter(torch.tensor(2.0)), surface(low, high, 16)

    def exact(x):
        return (torch.sin(PI * x[:, 0]) * torch.exp(-x[:, 1])).detach()

    def interior(x):
        ux, ut = slopes(model(x), x)
        return {"equation": ut - model.c * slopes(ux, x)[0] - (PI**2 - 1) * exact(x)}

    conditions = [(lambda x: {"readings": model(x)[:, 0] - exact(x)}, edge)]
    return Equation(model, interior, conditions, low, high, lambda: abs(model.c.item() - 1))


def lorenz():
    """Finds σ, ρ and β = 10, 28 and 8/3, starting from 1, from 41 readings of a path. The error is the worst one's."""
    truth, times = torch.tensor([10, 28, 8 / 3]), torch.linspace(0, 1, 41)
    model = nn.ModuleDict({"path": network(1, 24, 24, 24, 3)})
    model.c = nn.Parameter(torch.ones(3))

    def field(x, y, z, c):
        return c[0] * (y - x), x * (c[1] - z) - y, x * y - c[2] * z

    def path(t):
        return 10 * model["path"](4 * t - 2)

    exact = solve_ivp(
        lambda _, s: field(*s, truth.numpy()), (0, 1), [-8, 7, 27], "DOP853", times, rtol=1e-13, atol=1e-13
    )
    readings = torch.cat([times[:, None], torch.tensor(exact.y.T)], 1)

    def interior(t):
        state = path(t).unbind(1)
        gaps = [slopes(part, t)[0] - rate for part, rate in zip(state, field(*state, model.c), strict=True)]
        return {"equation": torch.stack(gaps, 1)}

    conditions = [(lambda rows: {"readings": path(rows[:, :1]) - rows[:, 1:]}, readings)]
    return Equation(model, interior, conditions, (0.0,), (1.0,), lambda: (model.c / truth - 1).abs().max().item())


def wave():
    """uₜₜ = 4 uₓₓ on the unit square, for a string released from rest in its first two modes."""
    model, low, high = network(2, 32, 32, 32, 1), (0.0, 0.0), (1.0, 1.0)
    edge, scored = surface(low, high, 48), grid(low, high, 100)
    start, edge = edge[edge[:, 1] == 0].requires_grad_(), edge[(edge[:, 1] < 1) | (edge[:, 0] % 1 == 0)]

    def exact(x):
        return sum(torch.sin(k * PI * x[:, 0]) * torch.cos(2 * k * PI * x[:, 1]) / k for k in (1, 2))

    def interior(x):
        ux, ut = slopes(model(x), x)
        return {"equation": slopes(ut, x)[1] - 4 * slopes(ux, x)[0]}

    conditions = [
        (lambda x: {"edge": model(x)[:, 0] - exact(x)}, edge),
        (lambda x: {"rest": slopes(model(x), x)[1]}, start),
    ]
    return Equation(model, interior, conditions, low, high, relative_error(model, scored, exact(scored)))


def poisson_3d():
    return _sines((1.0, 1.0, 1.0), 0.0, 12)


def plate():
    """Δ²u = f on the unit square, simply supported: u = Δu = 0 on the edge."""
    model, low, high = network(2, 24, 24, 24, 1), (0.0, 0.0), (1.0, 1.0)
    edge, scored = surface(low, high, 32).requires_grad_(), grid(low, high, 100)

    def exact(x):
        return torch.sin(PI * x.detach()).prod(1)

    def interior(x):
        return {"equation": laplacian(laplacian(model(x), x), x) - 4 * PI**4 * exact(x)}

    conditions = [(lambda x: {"edge": (u := model(x)[:, 0]), "moment": laplacian(u, x)}, edge)]
    return Equation(model, interior, conditions, low, high, relative_error(model, scored, exact(scored)))


def beam():
    """uₜₜ + uₓₓₓₓ = 0 for half a second: a pinned beam, released from rest in its first mode."""
    model, low, high = network(2, 24, 24, 24, 1), (0.0, 0.0), (1.0, 0.5)
    edge, scored = surface(low, high, 32), grid(low, high, 100)
    start, ends = edge[edge[:, 1] == 0].requires_grad_(), edge[edge[:, 0] % 1 == 0].requires_grad_()

    def exact(x):
        return (torch.sin(PI * x[:, 0]) * torch.cos(PI**2 * x[:, 1])).detach()

    def interior(x):
        ux, ut = slopes(model(x), x)
        return {"equation": slopes(ut, x)[1] + slopes(slopes(slopes(ux, x)[0], x)[0], x)[0]}

    conditions = [
        (lambda x: {"edge": model(x)[:, 0] - exact(x)}, torch.cat([start, ends]).detach()),
        (lambda x: {"rest": slopes(model(x), x)[1]}, start),
        (lambda x: {"moment": slopes(slopes(model(x), x)[0], x)[0]}, ends),
    ]
    return Equation(model, interior, conditions, low, high, relative_error(model, scored, exact(scored)))


TUNED_ON = {task.__name__: task for task in (poisson, helmholtz, kovasznay, burgers, diffusivity, lorenz, plate)}
HELD_OUT = {task.__name__: task for task in (wave, poisson_3d, beam)}
