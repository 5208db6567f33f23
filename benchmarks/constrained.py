"""Constrained weights on MNIST and Fashion-MNIST, on one thread.

python benchmarks/constrained.py          each set beside its tuned peers, in the same seconds
python benchmarks/constrained.py sizes    each set's file and accuracy, at fixed steps
python benchmarks/constrained.py tune     only the peers' tuning

Peers are tuned one setting at a time on validation loss. Delete their files in `results/peers/` to tune again.
"""

import json
import math
import sys
import time
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from constrained_peers import Bop, Clipped, GradualPruning, StraightThrough, TernaryStraightThrough
from peers import SEEDS, path_of
from shared import DATA, FASHION, save
from tasks import three_ways
from torch import nn

import pontryagin as pt
from pontryagin.comparison.tuning import tune_rate
from pontryagin.data.images import read_idx_images
from pontryagin.files import write_json
from pontryagin.models.packed import packed_bytes
from pontryagin.report.text import median_and_range

FOLDERS = {"mnist": DATA / "mnist", "fashion": FASHION}
BUDGETS = {"dense": (400, 200), "conv": (200, 100)}  # The peers' steps, and the batch size
NEVER = 10**9  # Or `fit` would spend time on copies of the best weights.

OURS = {
    "float": None,
    "4-bit": pt.Integer(4),
    "ternary": pt.Ternary(),
    "binary": pt.Binary(),
    "ternary 90": pt.Ternary(0.9),
    "sparse 90": pt.Sparse(0.9),
    "sparse 98": pt.Sparse(0.98),
    "box": pt.Box(0, math.inf),
}
PRUNING = partial(GradualPruning, steps=BUDGETS["dense"][0])
PEERS = {  # How to build each, and the settings that its search starts from
    "straight-through": (StraightThrough, {"free_lr": 0.06, "lr": 0.006}),
    "bop": (Bop, {"free_lr": 0.06, "rate": 0.003, "threshold": 1e-6}),
    "ternary straight-through": (TernaryStraightThrough, {"free_lr": 0.06, "lr": 0.006}),
    "pruning 90": (partial(PRUNING, sparsity=0.9), {"lr": 0.03, "end": 0.5}),
    "pruning 98": (partial(PRUNING, sparsity=0.98), {"lr": 0.03, "end": 0.5}),
    "clipped": (Clipped, {"free_lr": 0.04, "lr": 0.03}),
}
RACES = {
    **{(kind, "binary"): ("straight-through", "bop") for kind in BUDGETS},
    **{(kind, "ternary"): ("ternary straight-through",) for kind in BUDGETS},
    ("dense", "sparse 90"): ("pruning 90",),
    ("dense", "sparse 98"): ("pruning 98",),
    ("dense", "box"): ("clipped",),
}


@cache
def splits(data):
    parts = [read_idx_images(FOLDERS[data] / f"{part}-images-idx3-ubyte.gz") for part in ("train", "t10k")]
    x, y = np.concatenate([p.pixels for p in parts]).astype(np.float32), np.concatenate([p.labels for p in parts])
    return three_ways(x, y.astype(int), np.arange(60_000, 70_000), 5000)


def network(kind):
    """BatchNorm follows every layer, as is usual for binary weights."""
    layers, widths = [], (784, 256, 256, 256, 10) if kind == "dense" else (32 * 7 * 7, 64, 10)
    for i, o in pairwise(() if kind == "dense" else (1, 16, 32)):
        layers += [nn.Conv2d(i, o, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(o), nn.ReLU()]
    layers.append(nn.Flatten())
    for i, o in pairwise(widths):
        layers += [nn.Linear(i, o, bias=False), nn.BatchNorm1d(o), nn.ReLU()]
    return nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)


def trial(data, kind, method, seed, settings=None, seconds=None):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, (steps, batch), (train, *scored) = network(kind), BUDGETS[kind], splits(data)
    if method in OURS:
        optimizer = pt.FastEMSA(pt.constrain(model, {"*": OURS[method]}))
    else:
        optimizer = PEERS[method][0](model, **settings or tuned(data, kind, method)["best"])
    budget = {"batch_size": batch} | ({"max_seconds": seconds} if seconds else {"steps": steps})
    began = time.perf_counter()
    run = pt.fit(
        model, train, "cross_entropy", optimizer=optimizer, seed=seed, val_every=NEVER, progress=False, **budget
    )
    result = {"steps": run.steps, "seconds": time.perf_counter() - began, "bytes": len(packed_bytes(model))}
    for name, (x, y) in zip(("val", "test"), scored[: 1 if settings else 2], strict=False):
        with torch.no_grad():
            output = torch.cat([model(part) for part in x.split(250)])
        result[f"{name} loss"] = F.cross_entropy(output, y).item()
        result[f"{name} accuracy"] = (output.argmax(1) == y).float().mean().item()
    return result


def tuned(data, kind, method):
    if not (path := path_of(f"{data} {kind} {method}")).exists():
        score = cache(lambda *values: trial(data, kind, method, 0, dict(zip(best, values, strict=True)))["val loss"])
        best, grids = dict(PEERS[method][1]), {}
        for name, start in PEERS[method][1].items():
            tuning = tune_rate(lambda value, name=name: score(*(best | {name: value}).values()), start, 3, most=6)
            best[name], grids[name] = tuning.best, tuning.scores
        write_json({"best": best, "grids": grids}, path)
    return json.loads(path.read_text())


def race(data, kind, ours, peers):
    """With each seed, we get the seconds that the faster peer has just taken."""
    runs = {method: [] for method in (*peers, ours)}
    for seed in SEEDS:
        for peer in peers:
            runs[peer].append(trial(data, kind, peer, seed))
        runs[ours].append(trial(data, kind, ours, seed, seconds=min(runs[peer][-1]["seconds"] for peer in peers)))
    return {(data, kind, method): results for method, results in runs.items()}


def report(name, results):
    for case, runs in results.items():
        print(case, {key: median_and_range([run[key] for run in runs], ".4g") for key in runs[0] if "val" not in key})
    save(name, {" / ".join(case): runs for case, runs in results.items()})


def sizes():
    cases = [(data, "dense", method) for data in FOLDERS for method in OURS if method != "box"]
    return {case: [trial(*case, seed) for seed in SEEDS] for case in cases}


def main(part="races"):
    if part == "sizes":
        report("constrained-sizes", sizes())
        return
    races = [(data, kind, ours, peers) for data in FOLDERS for (kind, ours), peers in RACES.items()]
    for data, kind, _, peers in races:
        for peer in peers:
            tuned(data, kind, peer)
    if part != "tune":
        trial("mnist", "conv", "binary", 0, seconds=0.5)  # So that the first peer does not pay for warming up
        report("constrained", {case: runs for entry in races for case, runs in race(*entry).items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
