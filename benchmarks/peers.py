"""Tunes the peers, fixes each task's target from their runs, and finds the steps that each needs to reach it.

Nothing here is timed or depends on FastEMSA, so tasks run side by side, and the results are kept in `results/peers/`.
Delete a task's file there to tune it again.
"""

import json
import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

import torch
from shared import RESULTS
from tasks import TASKS

from pontryagin.files import write_json

SEEDS = range(3)
FIRST_RATES = {"adamw": 0.01, "nesterov": 0.03, "muon": 0.03, "soap": 0.03, "lbfgs": 1.0}


def contest_for(name):
    contest = TASKS[name].contest()
    contest.checks = 1
    return contest


def path_of(name):
    return RESULTS / "peers" / f"{name.lower().replace(' ', '-')}.json"


def tune_peers(name):
    torch.set_num_threads(1)
    task, contest, peers = TASKS[name], contest_for(name), {}

    def tuned(peer, steps, start):
        tuning = None if peer == "lbfgs" else contest.tune(peer, steps, trials=3, most=8, start=start)
        lr = tuning.best if tuning else start
        errors = [contest.result(peer, lr, steps, seed).test for seed in SEEDS]
        return {"steps": steps, "lr": lr, "grid": tuning and tuning.scores, "errors": errors}

    for peer, start in FIRST_RATES.items():
        if peer != "lbfgs" or contest.full_batch:  # One step of L-BFGS is ten iterations.
            peers[peer] = {"base": tuned(peer, task.steps // (10 if peer == "lbfgs" else 1), start)}
    target = min(median(found["base"]["errors"]) for found in peers.values())
    for peer, found in peers.items():
        base = found["base"]
        most = base["steps"] * {"adamw": 12 if task.smooth else 4, "nesterov": 3}.get(peer, 2)
        far = median(base["errors"]) > target * (2 if task.smooth else 1.1)
        lr, guess = base["lr"], most if far else base["steps"]
        if far and peer == "adamw":  # A much longer run can want another rate.
            found["long"] = tuned(peer, most, lr)
            lr = found["long"]["lr"]
        needed = [contest.steps_to(target, peer, lr, seed, guess, most) for seed in SEEDS]
        found |= {"lr": lr, "most": most, "needed": needed}
    write_json({"target": target, "peers": peers}, path_of(name))
    print(
        f"{name}: target {target:.3g};", {peer: f"{median(f['needed']):.0f}" for peer, f in peers.items()}, flush=True
    )


def load_peers(name):
    """A budget that was not enough is infinite."""
    saved = json.loads(path_of(name).read_text())
    for found in saved["peers"].values():
        found["needed"] = [steps or math.inf for steps in found["needed"]]
    return saved


def side_by_side(function, names):
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        return dict(zip(names, pool.map(function, names), strict=True))


def tune_missing(names):
    side_by_side(tune_peers, [name for name in names if not path_of(name).exists()])


if __name__ == "__main__":
    tune_missing(list(reversed(TASKS)))
