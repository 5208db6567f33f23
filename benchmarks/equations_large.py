"""50,000 weights and 50,000 rows: `solve` beside SOAP for the same processor time, on one thread, with the peak memory.

    python benchmarks/equations_large.py [--seconds 20] [--seeds 1]

`solve` is given all rows at once, with no `points`. SOAP draws batches of 256 from them, at each of three rates.
"""

import argparse
import resource
import time
from functools import partial

import torch
from equation_peers import first_order
from equation_problems import Equation, network, on_one_threads_clock, poisson, relative_error
from shared import save

import pontryagin as pt

POINTS, RATES = 50_000, (0.003, 0.01, 0.03)


def wide_poisson():
    """The task, and all of its points."""
    task = poisson(width=157)
    points = task.draw(POINTS)
    task.draw = lambda count: points[torch.randint(POINTS, [count])]
    return task, points.clone().requires_grad_()


def table(noise=0.0):
    model, x = network(6, 156, 156, 156, 1), 2 * torch.rand(POINTS + 5000, 6) - 1
    y = torch.sin(3 * x[:, 0] * x[:, 1]) + torch.exp(-2 * (x[:, 2] - x[:, 3]) ** 2) * x[:, 4] + x[:, 5] ** 2
    error, y = relative_error(model, x[POINTS:], y[POINTS:]), y + noise * torch.randn_like(y)
    task = Equation(model, lambda rows: {"fit": model(x[rows])[:, 0] - y[rows]}, [], (), (), error)
    task.draw = lambda count: torch.randint(POINTS, [count])
    return task, torch.arange(POINTS)


def noisy_table():
    return table(noise=0.1)


def whole(task, rows, seconds):
    began = time.perf_counter()
    pt.solve(task.model, lambda: task.residuals(rows), max_seconds=seconds, progress=False)
    return time.perf_counter() - began, task.error()


def soap(rate, task, _, seconds):
    return first_order("soap", rate, task, seconds)[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=1)
    options, results = parser.parse_args(), {}
    on_one_threads_clock()
    methods = {"solve": whole} | {f"soap {rate}": partial(soap, rate) for rate in RATES}
    for build in (wide_poisson, table, noisy_table):
        for name, method in methods.items():
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                seconds, error = method(*build(), options.seconds)
                results[f"{build.__name__}, {name}, seed {seed}"] = {"seconds": seconds, "error": error}
    results["peak gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    save("equations-large", results)
    print(*results.items(), sep="\n")
