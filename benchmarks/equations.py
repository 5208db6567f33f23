"""`solve` beside other methods on equations: the same network, start, seconds and one thread, in float64.

    python benchmarks/equations.py [TASK ...] [--methods NAME ...] [--seeds 3] [--seconds 10]

Prints a Markdown table, and saves each run's curve of error against seconds as it ends. A method whose package is
missing is left out: SOAP needs `pytorch-optimizer`, self-scaled Broyden `scimba`, and "torchzero-lm" `torchzero`.
"""

import argparse
import importlib.util
import math
import sys
import time
from itertools import product
from statistics import median

import torch
from equation_problems import HELD_OUT, TUNED_ON
from shared import save

import pontryagin as pt
from pontryagin.training.methods import make_optimizer
from pontryagin.training.schedule import Rates

TASKS = TUNED_ON | HELD_OUT
EQUATION_TERMS = {"equation", "along", "across", "mass"}
EDGE_WEIGHT = 100  # Of the other terms, for the peers
BATCH, ADAM_RATE, SOAP_RATE = 256, 0.01, 0.03
WARM_SHARE = 0.2


def ours(**options):
    def run(task, seconds):
        limits = {"max_seconds": seconds, "monitor": task.error, "progress": False}
        history = pt.solve(task.model, task.residuals, points=task.draw, **limits, **options).history
        return list(zip(history["seconds"], history["monitor"], strict=True))

    return run


@torch.enable_grad()
def peer_residual(task, points):
    """One vector whose sum of squares is the peers' loss."""
    terms = task.residuals(points.requires_grad_()).items()
    weights = {name: 1 if name in EQUATION_TERMS else EDGE_WEIGHT for name, _ in terms}
    return torch.cat([term.flatten() * math.sqrt(weights[name] / term.numel()) for name, term in terms])


def closure_at(task, points):
    def closure():
        task.model.zero_grad()
        loss = peer_residual(task, points).square().sum()
        loss.backward(inputs=list(task.model.parameters()))
        return loss

    return closure


def timed(task, step, seconds, spent=0.0):
    """Calls step(share of the time spent), and scores about a hundred times, off the clock."""
    curve, began, scored = [], spent, -math.inf
    while spent < seconds:
        start = time.perf_counter()
        step((spent - began) / (seconds - began))
        spent += time.perf_counter() - start
        if spent - scored > seconds / 100:
            curve.append((scored := spent, task.error()))
    return curve


def first_order(name, rate):
    """On fresh points at each step, with the schedule that `fit` uses."""

    def run(task, seconds):
        optimizer = make_optimizer(name, task.model, rate)
        rates = Rates(optimizer, "warmup-decay")

        def step(share):
            rates.before_step(share)
            closure_at(task, task.draw(BATCH))()
            optimizer.step()

        return timed(task, step, seconds)

    return run


def after_warm_start(warm_start, stepper):
    """Then on fixed points, which these methods need."""

    def run(task, seconds):
        curve = warm_start(task, WARM_SHARE * seconds)
        return curve + timed(task, stepper(task, task.draw(task.peer_points)), seconds, WARM_SHARE * seconds)

    return run


def lbfgs(task, points):
    optimizer = make_optimizer("lbfgs", task.model)
    return lambda _: optimizer.step(closure_at(task, points))


def broyden(task, points):
    from scimba_torch.optimizers.ssbroyden import SSBroyden

    torch.set_default_device(None)  # The import sets one, which slows every later call of PyTorch.
    optimizer = SSBroyden(task.model.parameters(), tolerance_grad=1e-30, method="ssbroyden")
    return lambda _: optimizer.step(closure_at(task, points))


def torchzero_lm(task, points):
    import torchzero as tz

    optimizer = tz.Optimizer(task.model.parameters(), tz.m.LevenbergMarquardt(tz.m.GaussNewton()))
    return lambda _: optimizer.step(lambda backward=True: peer_residual(task, points))


ADAM, SOAP = first_order("adam", ADAM_RATE), first_order("soap", SOAP_RATE)
METHODS = {
    "solve": ours(),
    "no-corrections": ours(corrections=0),
    "adam-lbfgs": after_warm_start(ADAM, lbfgs),
    "soap": SOAP,
    "broyden": after_warm_start(ADAM, broyden),
    "torchzero-lm": after_warm_start(ADAM, torchzero_lm),
}
PACKAGES = {"soap": "pytorch_optimizer", "broyden": "scimba_torch", "torchzero-lm": "torchzero"}


def within(curve, seconds):
    return [(spent, error) for spent, error in curve if spent <= seconds and math.isfinite(error)] or [
        (seconds, math.inf)
    ]


def lead(curve, other):
    """How many times sooner `curve` reached the least error of `other`; 0 if it never did."""
    spent, target = min(other, key=lambda point: point[1])
    return spent / next((own for own, error in curve if error <= target), math.inf)


def table(results, methods):
    """Each method's last error within the time, and in brackets the lead of `solve` over it. Medians over seeds."""
    lines = [["Equation", *methods], ["---"] * (1 + len(methods))]
    for task, curves in results.items():
        lines.append([task + (" (held out)" if task in HELD_OUT else "")])
        for method in methods:
            cell = f"{median(curve[-1][1] for curve in curves[method]):.0e}"
            if method != "solve" and "solve" in curves:
                cell += f" ({median(map(lead, curves['solve'], curves[method])):.1f}×)"
            lines[-1].append(cell)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["solve", "no-corrections", "adam-lbfgs", "soap"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--name", default="equations", help="of the file in benchmarks/results")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {sorted(unknown)}")
    methods = [method for method in options.methods if importlib.util.find_spec(PACKAGES.get(method, "torch"))]
    if missing := set(options.methods) - set(methods):
        print(f"Left out for want of a package: {sorted(missing)}", file=sys.stderr)
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.optim.SGD(
        [torch.zeros(1)]
    ).step()  # PyTorch's first optimizer imports for seconds, which no method should pay.
    results = {}
    for name, seed, method in product(options.tasks or TASKS, range(options.seeds), methods):
        torch.manual_seed(seed)
        curve = within(METHODS[method](TASKS[name](), options.seconds), options.seconds)
        results.setdefault(name, {}).setdefault(method, []).append(curve)
        save(options.name, {"seconds": options.seconds, "curves": results})
        print(f"{name}, seed {seed}, {method}: {curve[-1][1]:.1e}", file=sys.stderr)
    print(table(results, methods))


if __name__ == "__main__":
    main()
