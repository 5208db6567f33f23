"""Longer runs on larger models: how soon FastEMSA, untuned, reaches the test error that each tuned peer ends with.

python benchmarks/long.py [TASK ...] [--length 1] [--device cpu] [--only peers|ours|clock]

Errors depend on steps alone, so tasks run side by side for them, and only the clock needs a quiet machine. Each run is
kept in `results/long/` as it ends, and is not made again: delete `fast-emsa.json` there after a change to the step.
"""

import argparse
import json
import math
import time
from dataclasses import dataclass, fields
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean, median

import pytorch_optimizer
import torch
from long_tasks import LONG_TASKS
from peers import SEEDS, side_by_side
from shared import RESULTS
from suite import OURS, markdown

import pontryagin as pt
from pontryagin.comparison.contest import Contest, Result
from pontryagin.files import write_json
from pontryagin.optim.fast_emsa import DEFAULT_LR
from pontryagin.report.text import median_and_range
from pontryagin.training.methods import Method

PEERS = ("adamw", "muon", "soap", "kl-soap")
DEAREST = 10  # A peer whose step costs more AdamW steps than this gets too few of them to be worth tuning.
PROBE = 62  # Steps that give a peer's cost: SOAP refreshes on every tenth, and fewer drown in the validation's time.


def version_of(method):
    package = "pontryagin" if method == OURS else "pytorch-optimizer"
    return f"torch {torch.__version__}, {package} {version(package)}"


@dataclass
class KeptContest(Contest):
    folder: Path = RESULTS

    def kept(self, method, key, measure):
        path = self.folder / f"{method}.json"
        saved = json.loads(path.read_text()) if path.exists() else {}
        if saved.get("version") != version_of(method):
            saved = {"version": version_of(method)}
        if key not in saved:
            saved[key] = measure()
            write_json(saved, path)
            print(self.folder.name, method, key, saved[key], flush=True)
        return saved[key]

    def result(self, method, lr, steps, seed):
        key = f"errors: lr {lr:g}, decay {self.weight_decay:g}, {steps} steps, seed {seed}"
        errors = self.kept(method, key, lambda: self.run(method, lr, steps, seed)[:2])
        return Result(*(math.inf if error is None else error for error in errors), None)

    def seconds(self, peer, settings, our_steps):
        """The peer's and ours. They are timed back to back and kept together, since a machine's speed drifts."""

        def both():
            self.weight_decay = settings["decay"]
            theirs = self.run(peer, settings["lr"], settings["steps"], 0).run.seconds
            self.weight_decay = 0.0
            return theirs, self.run(OURS, DEFAULT_LR, our_steps, 0).run.seconds

        return self.kept(OURS, f"seconds: {settings['steps']} steps of {peer}, {our_steps} of ours", both)

    def cost(self, method):
        """In seconds of this process, so that it holds on a busy machine. It only sets a budget."""

        def probe(steps):
            began = time.process_time()
            self.run(method, 1e-4, steps, 0)
            return time.process_time() - began

        return self.kept(method, "cost of a step", lambda: (probe(2), probe(PROBE) - probe(2))[1] / (PROBE - 2))


def contest_for(name, device):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Fitted classifiers crawl otherwise.
    plain = LONG_TASKS[name].contest()
    settings = {field.name: getattr(plain, field.name) for field in fields(plain)}
    settings |= {"model": lambda: plain.model().to(device), "checks": 1}
    contest = KeptContest(**settings, folder=RESULTS / "long" / device / name.lower().replace(" ", "-"))
    contest.methods["kl-soap"] = Method(
        lambda model, lr, decay: pytorch_optimizer.KLSOAP(model.parameters(), lr, weight_decay=decay), 0.003
    )
    return contest


def screened_peers(contest, task):
    """AdamW and the best of the others, by validation error in equal time, each with its best settings."""
    found = {}
    for peer in PEERS[: 1 if task.pretrained else None]:
        cost = 1 if peer == "adamw" else contest.cost(peer) / contest.cost("adamw")
        if cost <= DEAREST:
            steps, start = round(task.screening_steps / cost), found["adamw"]["lr"] if found else task.first_rate
            tuning = contest.tune(peer, steps, trials=3, most=6, start=start)
            found[peer] = {"cost": cost, "lr": tuning.best, "decay": 0.0, "val": tuning.scores[tuning.best]}
    adamw = found["adamw"]
    for contest.weight_decay in () if task.pretrained else (0.1, 0.3, 1.0, 3.0):
        if (val := contest.result("adamw", adamw["lr"], task.screening_steps, 0).val) >= adamw["val"]:
            break
        adamw |= {"decay": contest.weight_decay, "val": val}
    rival = min(found.keys() - {"adamw"} or found, key=lambda peer: found[peer]["val"])
    return {peer: found[peer] for peer in ("adamw", rival)}


def tuned_peers(contest, task, length):
    """The screened peers with their rates tuned again at full length, and their test errors."""
    peers = screened_peers(contest, task)
    for peer, own in peers.items():
        contest.weight_decay, steps = own["decay"], round(length * task.steps / own["cost"])
        lr = contest.tune(peer, steps, trials=3, most=6, start=own["lr"]).best
        own |= {"steps": steps, "lr": lr, "errors": [contest.result(peer, lr, steps, seed).test for seed in SEEDS]}
    contest.weight_decay = 0.0
    return peers


def measure(name, options, last):
    """Goes through the peers, our steps and the clock, and stops after `last`."""
    task, contest = LONG_TASKS[name], contest_for(name, options.device)
    peers, steps = tuned_peers(contest, task, options.length), round(options.length * task.steps)
    if last == "peers":
        return None
    if last == "clock" and not task.pretrained:
        for method in (OURS, *peers):  # A first step imports and allocates.
            contest.run(method, 1e-4, 2, 0)
    ours = [contest.result(OURS, DEFAULT_LR, steps, seed).test for seed in SEEDS]
    for peer, own in peers.items():
        target = median(own["errors"])  # The search starts at half the steps, since a long run can overfit.
        own["needed"] = [contest.steps_to(target, OURS, DEFAULT_LR, seed, steps // 2, steps) for seed in SEEDS]
        if last == "clock":
            our_steps = math.ceil(min(median(own["needed"]), steps))
            own["seconds"], own["our_seconds"] = contest.seconds(peer, own, our_steps)
    state = pt.FastEMSA(model := contest.model()).plan().state_bytes
    adams_state = 2 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    return {"peers": peers, "errors": ours, "state": state / adams_state}


def lead(peer):
    """An upper bound if FastEMSA did not reach the peer's error in AdamW's steps."""
    return peer["seconds"] / peer["our_seconds"]


def report(results):
    rows = [["Task", "Our error in AdamW's steps", "Peer", "Its error", "Its seconds", "Our steps to it", "Lead"]]
    for name, result in results.items():
        for peer, own in result["peers"].items():
            ours = [name, median_and_range(result["errors"])] if peer == "adamw" else ["", ""]
            theirs = [f"{peer}, {own['steps']} steps", median_and_range(own["errors"]), f"{own['seconds']:.0f}"]
            bound = "< " * math.isinf(median(own["needed"]))
            rows.append([*ours, *theirs, median_and_range(own["needed"]), f"{bound}{lead(own):.2f}"])
    print(markdown(rows), {name: f"state {result['state']:.2f}" for name, result in results.items()})
    if scratch := [result["peers"] for name, result in results.items() if not LONG_TASKS[name].pretrained]:
        adamw = geometric_mean(lead(peers["adamw"]) for peers in scratch)
        best = geometric_mean(min(map(lead, peers.values())) for peers in scratch)
        print(f"From scratch, geometric mean: {adamw:.2g} times AdamW, {best:.2g} times the best peer.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(LONG_TASKS))
    parser.add_argument("--length", type=float, default=1, help="multiplies every budget")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=["peers", "ours", "clock"], help="stop after this part, in one process")
    options = parser.parse_args()
    if not options.only and options.device == "cpu":
        side_by_side(partial(measure, options=options, last="ours"), options.tasks)
    results = {name: measure(name, options, options.only or "clock") for name in options.tasks}
    if options.only in (None, "clock"):
        report(results)
