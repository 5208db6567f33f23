"""`solve` beside other methods on equations: the same network and start, in float64.

    python benchmarks/equations.py [TASK ...] [--minutes 22] [--again]
    python benchmarks/equations.py TASK ... --methods NAME ... --seconds S [--seeds 1]

The first form makes the docs' table. Its runs come in the order of `plan`, and it leaves out those that would pass
`--minutes`; the same command then carries on. The second form runs any methods, as for choosing the best peer.

Each run has one thread, and its seconds are the processor time of this process. A run is saved as it ends, under its
equation, method, seed and seconds, and is not repeated without `--again`. The table at the end is of all saved runs,
and `--minutes 0` prints just that. The peers need `pytorch-optimizer`, `scimba`, `torch-levenberg-marquardt` and
`torchzero`.
"""

import argparse
import json
import math
import sys
import time
from functools import partial
from itertools import product
from statistics import geometric_mean, median

import torch
from equation_peers import PEERS
from equation_problems import HELD_OUT, TUNED_ON, on_one_threads_clock
from shared import RESULTS, save

import pontryagin as pt

TASKS = TUNED_ON | HELD_OUT
OWN_SECONDS = dict.fromkeys(TASKS, 10) | {"helmholtz": 20, "burgers": 30, "diffusivity": 5, "lorenz": 5}
PEER_SECONDS, PLAIN_SECONDS, LONG_SECONDS, SEEDS = 120, 20, 300, 3
# The peer that did best in short runs. It has up to twice the points of those, since a long run outgrows them.
BEST = {
    "poisson": ("natural-gradient", {"points": 768, "fresh": False}),
    "helmholtz": ("torch-lm", {"points": 1024}),
    "kovasznay": ("natural-gradient", {"points": 384, "fresh": False}),
    "burgers": ("torch-lm", {"points": 1536}),
    "diffusivity": ("natural-gradient", {"points": 256}),
    "lorenz": ("natural-gradient", {"points": 128}),
    "wave": ("natural-gradient", {"points": 512, "fresh": False}),
    "poisson_3d": ("torch-lm", {"points": 1024}),
    "beam": ("natural-gradient", {"points": 256, "fresh": False}),
}


def ours(task, seconds, **options):
    limits = {"max_seconds": seconds, "monitor": task.error, "progress": False}
    run = pt.solve(task.model, task.residuals, points=task.draw, **limits, **options)
    return [*zip(run.history["seconds"], run.history["monitor"], strict=True), (run.seconds, task.error())]


METHODS = {"solve": ours, "no-corrections": partial(ours, corrections=0)} | PEERS


def settings(name, method):
    if method in ("solve", "no-corrections", "soap"):
        return {}
    best, chosen = BEST.get(name, (None, {"points": 512}))
    return chosen if method == best else {"points": chosen["points"]}


def plan():
    """The runs of the table as (task, method, seed, seconds), the most needed first."""

    def own(names):
        return [(name, "solve", seed, OWN_SECONDS[name]) for seed in range(SEEDS) for name in names]

    def peers(names):
        return [(name, BEST[name][0], 0, PEER_SECONDS) for name in names]

    tuned = [name for name in BEST if name in TUNED_ON]
    plain = [(name, "no-corrections", 0, PLAIN_SECONDS) for name in BEST]
    return [*own(tuned), *peers(tuned), ("burgers", "solve", 0, LONG_SECONDS), *own(HELD_OUT), *plain, *peers(HELD_OUT)]


def thinned(curve):
    """As text: each error that is a tenth below all before it, the least, and the last."""
    kept, least = [], min((point for point in curve if math.isfinite(point[1])), key=lambda point: point[1])
    for point in curve:
        if not kept or point[1] < 0.9 * min(error for _, error in kept) or point is least or point is curve[-1]:
            kept.append(point)
    return " ".join(f"{spent:.3g}:{error:.1e}" for spent, error in kept)


def saved():
    path = RESULTS / "equations.json"
    return json.loads(path.read_bytes())["results"] if path.exists() else {}


def curves(results, task, method, seconds=None):
    """The budget, by default the longest that was run, and each seed's curve with it."""
    runs = {}
    for key, text in results.items():
        *names, seed, budget = key.split()
        if names == [task, method]:
            runs.setdefault(float(budget), {})[seed] = [tuple(map(float, point.split(":"))) for point in text.split()]
    seconds = seconds or max(runs, default=0)
    return seconds, runs.get(seconds, {})


def least(curve):
    return min(error for _, error in curve)


def time_to(target, curve):
    return next((spent for spent, error in curve if error <= target), math.inf)


def lead(own, others):
    """How many times sooner our median seed reached the least error of each other run; 0 if it never did."""
    return median(time_to(least(other), other) / median(time_to(least(other), c) for c in own) for other in others)


def most_accurate(results, task, methods, own):
    """Of those that were run: its least error, its name, its seconds and our lead. None if there is none."""
    found = [(method, *curves(results, task, method)) for method in methods]
    scores = [(median(map(least, runs.values())), m, s, lead(own, runs.values())) for m, s, runs in found if runs]
    return min(scores, default=None)


def table(results):
    head = ["Equation", "`solve`", "Its seconds", "Best peer", "Its error", "Sooner", "No corrections", "Sooner"]
    lines, leads = [head, ["---"] * len(head)], {}
    for task in TASKS:
        if not (own := list(curves(results, task, "solve", OWN_SECONDS[task])[1].values())):
            continue
        ends, group = sorted(curve[-1][1] for curve in own), "held out" if task in HELD_OUT else "tuned on"
        line = [task + " (held out)" * (task in HELD_OUT), f"{median(ends):.1e} ({ends[0]:.0e}–{ends[-1]:.0e})"]
        line.append(f"{median(curve[-1][0] for curve in own):.1f}")
        if peer := most_accurate(results, task, PEERS, own):
            error, method, seconds, ahead = peer
            line += [f"`{method}`" + f", {seconds:g} s" * (seconds != PEER_SECONDS), f"{error:.0e}", f"{ahead:.1f}×"]
            leads.setdefault(f"{group}, over the best peer", []).append(ahead)
        line += [""] * (6 - len(line))
        if plain := most_accurate(results, task, ["no-corrections"], own):
            line += [f"{plain[0]:.0e}", f"{plain[3]:.1f}×"]
            leads.setdefault(f"{group}, over no corrections", []).append(plain[3])
        lines.append(line + [""] * (len(head) - len(line)))
    summary = [
        f"Lead, {name}: {geometric_mean(values) if min(values) else 0:.1f} in geometric mean of {len(values)}, "
        f"least {min(values):.1f}"
        for name, values in leads.items()
    ]
    for curve in curves(results, "burgers", "solve", LONG_SECONDS)[1].values():
        summary.append(f"Burgers: {curve[-1][1]:.1e} in {curve[-1][0]:g} s; 5e-8 first at {time_to(5e-8, curve):g} s")
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *summary])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--minutes", type=float, default=22)
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seconds", type=float, default=10, help="for --methods")
    parser.add_argument("--seeds", type=int, default=1, help="for --methods")
    parser.add_argument("--again", action="store_true", help="replace saved runs")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {sorted(unknown)}")
    names = options.tasks or TASKS
    chosen = product(names, options.methods or (), range(options.seeds), [options.seconds])
    on_one_threads_clock()
    began, left = time.monotonic(), 0.0
    for name, method, seed, seconds in chosen if options.methods else plan():
        if name not in names or ((key := f"{name} {method} {seed} {seconds:g}") in saved() and not options.again):
            continue
        if time.monotonic() - began + seconds > 60 * options.minutes:
            left += seconds
            continue
        torch.manual_seed(seed)
        curve = thinned(METHODS[method](TASKS[name](), seconds, **settings(name, method)))
        save("equations", dict(sorted((saved() | {key: curve}).items())))  # Read anew: another may run other tasks.
        print(key, curve.split()[-1], file=sys.stderr)
    print(table(saved()))
    if left:
        print(f"{left / 60:.1f} minutes of runs are left.", file=sys.stderr)


if __name__ == "__main__":
    main()
