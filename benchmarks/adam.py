"""FastEMSA for 600 steps, beside tuned AdamW for over five times as long; and the cost of one step of each."""

from statistics import median

import torch
from peers import SEEDS, contest_for, load_peers, tune_missing
from shared import save

from pontryagin.optim.fast_emsa import DEFAULT_LR
from pontryagin.report.text import median_and_range

STEPS, ADAM_STEPS = 600, 4500

if __name__ == "__main__":
    tune_missing(names := ["surrogate", "naval"])
    torch.set_num_threads(1)
    results = {}
    for name in names:
        contest, lr = contest_for(name), load_peers(name)["peers"]["adamw"]["lr"]  # Tuned at 3,600 steps
        contest.run("fast-emsa", DEFAULT_LR, 2, 0)
        pairs = [
            (contest.run("fast-emsa", DEFAULT_LR, STEPS, s), contest.run("adamw", lr, ADAM_STEPS, s)) for s in SEEDS
        ]
        longer = [adam.run.seconds / ours.run.seconds for ours, adam in pairs]
        results[name] = {
            "our error": [ours.test for ours, _ in pairs],
            "our seconds": [ours.run.seconds for ours, _ in pairs],
            "AdamW's error": [adam.test for _, adam in pairs],
            "AdamW's seconds over ours": longer,
            "our step over AdamW's": [ADAM_STEPS / STEPS / ratio for ratio in longer],
        }
        print(name, {key: median_and_range(values) for key, values in results[name].items()}, flush=True)
        behind = median(results[name]["AdamW's error"]) > median(results[name]["our error"])
        print(f"AdamW is {'still behind' if behind else 'ahead'} after {median(longer):.1f} times our seconds.")
    save("adam", results)
