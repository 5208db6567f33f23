"""`FastEMSA` on its defaults beside tuned AdamW and SOAP, on jobs that it is not tuned on.

    python held_out.py [JOB ...] [--peers-only]

AdamW gets 1.6 times the steps, for its cheaper step. The peers' rates are tuned on validation data, and their results
are kept in `results/peers/`; delete a job's file there to tune it again. The lead is the best peer's error over ours.
"""

import argparse
import functools
import json
import math
import traceback
from statistics import median

import torch
from held_out_jobs import JOBS
from shared import RESULTS, save

import pontryagin as pt
from pontryagin.comparison.tuning import tune_rate
from pontryagin.files import write_json
from pontryagin.report.text import aligned, median_and_range
from pontryagin.training.methods import make_optimizer
from pontryagin.training.schedule import Rates

SEEDS = range(3)
STEPS_TIMES = {"adamw": 1.6, "soap": 1.0}
FAILED = {"val": math.inf, "test": math.inf}


def train(name, build, seed, steps_times=1.0):
    """The validation and test errors of the last weights."""
    torch.manual_seed(seed)
    job = JOBS[name]()
    optimizer, steps = build(job.model), round(job.steps * steps_times)
    rates = Rates(optimizer, "warmup-decay")
    for step in range(steps):
        rates.before_step((step + 0.5) / steps)
        optimizer.zero_grad()
        job.loss().backward()
        try:
            optimizer.step()
        except (FloatingPointError, torch.linalg.LinAlgError):
            return FAILED
        if not all(parameter.isfinite().all() for parameter in job.model.parameters()):
            return FAILED
    with torch.no_grad():
        return {use: float(job.error(use).nan_to_num(math.inf, math.inf)) for use in FAILED}


def with_real_weights(peer, lr, model):
    """Neither fused AdamW nor SOAP takes complex weights, so they get each as a view of its two real parts."""
    views = {p: torch.nn.Parameter(torch.view_as_real(p.detach())) for p in model.parameters() if p.is_complex()}

    def hand_over(weight):
        views[weight].grad, weight.grad = torch.view_as_real(weight.grad.resolve_conj()).contiguous(), None

    for weight in views:
        weight.register_post_accumulate_grad_hook(hand_over)
    return make_optimizer(peer, torch.nn.ParameterList(views.get(p, p) for p in model.parameters()), lr)


def tune_peer(name, peer):
    @functools.cache
    def errors(lr, seed):
        return train(name, functools.partial(with_real_weights, peer, lr), seed, STEPS_TIMES[peer])

    tuning = tune_rate(lambda lr: errors(lr, 0)["val"], 0.01, trials=6, most=10)
    if tuning.at_edge:
        raise RuntimeError(f"The best rate of {peer} on {name} is at the edge of its grid: {tuning.scores}.")
    return {"lr": tuning.best, "grid": tuning.scores, "errors": [errors(tuning.best, seed)["test"] for seed in SEEDS]}


def peer_errors(name):
    path = RESULTS / "peers" / f"held-out-{name.replace('_', '-')}.json"
    if not path.exists():
        write_json({peer: tune_peer(name, peer) for peer in STEPS_TIMES}, path)
    saved = json.loads(path.read_text())
    return {peer: [math.inf if error is None else error for error in saved[peer]["errors"]] for peer in STEPS_TIMES}


def our_error(name, seed):
    """A job that cannot run counts as lost, and the others are still reported."""
    try:
        return train(name, pt.FastEMSA, seed)["test"]
    except Exception:
        traceback.print_exc()
        return math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--peers-only", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    peers = {name: peer_errors(name) for name in options.jobs}
    if options.peers_only:
        return
    results, rows = {}, [("job", "fast-emsa", *STEPS_TIMES, "lead")]
    for name in options.jobs:
        errors = {"fast-emsa": [our_error(name, seed) for seed in SEEDS], **peers[name]}
        lead = min(map(median, peers[name].values())) / median(errors["fast-emsa"])
        results[name] = {"errors": errors, "lead": lead}
        rows.append((name, *map(median_and_range, errors.values()), f"{lead:.3g}"))
    print(aligned(rows))
    if set(results) == set(JOBS):
        save("held-out", results)


if __name__ == "__main__":
    main()
