"""Solve a DeepXDE problem: find the diffusivity in a heat equation from readings. Run with DDE_BACKEND=pytorch."""

import deepxde as dde
import numpy as np

import pontryagin as pt


def exact(x):
    return np.sin(np.pi * x[:, :1]) * np.exp(-0.1 * np.pi**2 * x[:, 1:])


def main():
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(0)
    diffusivity = dde.Variable(0.5)
    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, 1))
    sensors = domain.random_points(10)
    conditions = [
        dde.icbc.DirichletBC(domain, exact, lambda _, on_boundary: on_boundary),
        dde.icbc.IC(domain, exact, lambda _, at_start: at_start),
        dde.icbc.PointSetBC(sensors, exact(sensors)),
    ]

    def heat(x, u):
        return dde.grad.jacobian(u, x, j=1) - diffusivity * dde.grad.hessian(u, x)

    data = dde.data.TimePDE(domain, heat, conditions, num_boundary=60, num_initial=30, anchors=sensors)
    model = dde.Model(data, dde.nn.FNN([2, 16, 16, 1], "tanh", "Glorot normal"))

    run = pt.solve(**pt.from_deepxde(model, [diffusivity]), tolerance=1e-6)
    print(f"{run}\nDiffusivity: {diffusivity.item():.8f}")


if __name__ == "__main__":
    main()
