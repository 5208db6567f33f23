"""Seconds to a fixed test error: FastEMSA on its defaults beside tuned peers, on one thread.

python benchmarks/suite.py [TASK ...]
"""

import math
import sys
from statistics import geometric_mean, median

import torch
from peers import SEEDS, contest_for, load_peers, side_by_side, tune_missing
from shared import ROOT, save
from tasks import TASKS

from pontryagin.optim.fast_emsa import DEFAULT_LR
from pontryagin.report.panels import Panel, draw

OURS = "fast-emsa"
SHARE_OF_STEPS = 0.6  # Of AdamW's, for the untuned variants: fewer seconds unless our step costs 1.67 of theirs
VARIANTS = {"no schedule": (1, "constant"), "lr / 3": (1 / 3, None), "lr × 3": (3, None)}


def count_our_steps(name):
    torch.set_num_threads(1)
    steps, contest, target = TASKS[name].steps, contest_for(name), load_peers(name)["target"]
    needed, variants = [contest.steps_to(target, OURS, DEFAULT_LR, seed, steps, 4 * steps) for seed in SEEDS], {}
    for variant, (factor, contest.schedule) in VARIANTS.items():
        budget = round(SHARE_OF_STEPS * steps)
        variants[variant] = [contest.run(OURS, factor * DEFAULT_LR, budget, seed).test for seed in SEEDS]
    return {"lr": DEFAULT_LR, "needed": needed, "most": 4 * steps, "variants": variants}


def time_methods(name, ours):
    """Our runs are timed whole. A peer's steps all cost the same, so a short run of them is timed and scaled."""
    contest, saved = contest_for(name), load_peers(name)
    methods = {OURS: ours, **saved["peers"]}
    for method, found in methods.items():
        contest.run(method, found["lr"], 2, 0)
        found["seconds"] = []
    for seed in SEEDS:
        for method, found in methods.items():
            steps = min(found["needed"][seed], found["most"])
            timed = math.ceil(steps) if method == OURS else found["base"]["steps"] // 3
            run = contest.run(method, found["lr"], timed, seed).run
            found["seconds"].append(run.seconds * steps / run.steps)
    return {"target": saved["target"], "methods": methods}


def reached(found):
    return math.isfinite(median(found["needed"]))


def lead(methods, peer):
    return median(methods[peer]["seconds"]) / median(methods[OURS]["seconds"])


def leads(methods):
    """Over AdamW and over the best peer. A peer that never got there counts with the seconds that it was given."""
    return lead(methods, "adamw"), min(lead(methods, p) for p in methods if p != OURS and reached(methods[p]))


def cell(found):
    if found is None:
        return ""
    seconds = found["seconds"]
    return (
        f"{median(seconds):.2g} ({min(seconds):.2g}–{max(seconds):.2g})" if reached(found) else f"> {min(seconds):.2g}"
    )


def markdown(rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]) + "\n"


def report(results):
    columns = [OURS, "adamw", "soap", "muon", "nesterov", "lbfgs"]
    for held_out in (False, True):
        rows = [["Held-out task" if held_out else "Task", "Target", *columns, "Lead on AdamW", "Lead on best peer"]]
        for name, result in results.items():
            if TASKS[name].held_out == held_out:
                methods = result["methods"]
                ratios = [f"{'< ' * (not reached(methods[OURS]))}{ratio:.2g}" for ratio in leads(methods)]
                ratios[0] = "> " * (not reached(methods["adamw"])) + ratios[0]
                rows.append([name, f"{result['target']:.3g}", *(cell(methods.get(c)) for c in columns), *ratios])
        print(markdown(rows))
    for kind, smooth in (("Smooth", True), ("Noisy", False)):
        if ratios := [leads(r["methods"]) for name, r in results.items() if TASKS[name].smooth == smooth]:
            adamw, best = map(geometric_mean, zip(*ratios, strict=True))
            print(f"{kind} tasks, geometric mean: {adamw:.2g} times AdamW, {best:.2g} times the best peer.")
    rows = [["Task", "AdamW", *VARIANTS]]
    for name, result in results.items():
        errors = [result["methods"]["adamw"]["base"]["errors"], *result["methods"][OURS]["variants"].values()]
        rows.append([name, *(f"{median(same):.3g}" for same in errors)])
    print("\n" + markdown(rows))


def headline(name):
    """Test error against seconds. Each point is a whole run with its own schedule, and the median of the seeds."""
    contest, peers, series = contest_for(name), load_peers(name)["peers"], {}
    for label, method, budgets in (
        ("FastEMSA, untuned", OURS, (100, 200, 600)),
        ("SOAP, tuned", "soap", (100, 200, 600)),
        ("Muon, tuned", "muon", (100, 200, 600)),
        ("AdamW, tuned", "adamw", (150, 400, 1200)),
    ):
        lr = DEFAULT_LR if method == OURS else peers[method]["base"]["lr"]
        runs = [[contest.run(method, lr, steps, seed) for seed in SEEDS] for steps in budgets]
        series[label] = (
            [median(r.run.seconds for r in same) for same in runs],
            [median(r.test for r in same) for same in runs],
        )
    panel = Panel(f"{name.capitalize()} task, one CPU thread", "seconds", "test RMSE / std", series, log_y=True)
    draw([panel]).savefig(ROOT / "docs" / "figures" / "headline.png", dpi=130)


if __name__ == "__main__":
    names = sys.argv[1:] or list(TASKS)
    tune_missing(names)
    counted = side_by_side(count_our_steps, names)
    torch.set_num_threads(1)
    results = {name: time_methods(name, counted[name]) for name in names}
    report(results)
    if not sys.argv[1:]:
        save("suite", results)
        headline("surrogate")
