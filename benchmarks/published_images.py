"""The MNIST and Fashion-MNIST studies at full length. Stop it at any time: run again, it carries on.

python benchmarks/published_images.py [mnist] [fashion] [--device cuda] [--jobs 10 --timed 1]

With --jobs, that many processes first tune the baselines and run the seeds that are not timed. The timed runs then
have the machine to themselves.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from shared import DATA, FASHION, ROOT

from pontryagin.studies.catalogue import run_study
from pontryagin.studies.image_race import ENTRANTS, ImageRace
from pontryagin.studies.outcome import Settings

FOLDERS = {"mnist": DATA / "mnist", "fashion": FASHION}


def prepare(name, settings, method, seeds):
    torch.set_num_threads(1)
    began, race = time.perf_counter(), ImageRace(name, settings)
    lr = race.tuned_rate(method)
    for seed in seeds:
        race.result(method, lr, seed)
    print(f"{name}, {method}: rate {lr:g} and seeds {seeds} in {time.perf_counter() - began:.0f} s", flush=True)


def untimed_work(studies):
    """E-MSA's runs are the longest, so they go first, a process each."""
    seeds = {
        name: list(settings.seed_range[len(settings.seed_range[: settings.timed]) :])
        for name, settings in studies.items()
    }
    work = [(name, settings, "emsa", [seed]) for name, settings in studies.items() for seed in seeds[name]]
    others = [method for method in ENTRANTS if method != "emsa"]
    return work + [(name, settings, method, seeds[name]) for method in others for name, settings in studies.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="mnist, fashion, or by default both")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, help="the first epoch by default")
    parser.add_argument("--seeds", type=int, help="3 by default")
    parser.add_argument("--timed", type=int, help="how many of the seeds give the seconds; all by default")
    parser.add_argument("--jobs", type=int, help="processes for the work that is not timed")
    parser.add_argument("--output", type=Path, default=ROOT / "runs" / "studies", help="for NAME.json and NAME.png")
    parser.add_argument("--checkpoints", type=Path, default=ROOT / "runs" / "studies")
    given = parser.parse_args()
    counts = given.steps, given.seeds, given.timed, given.jobs
    if set(given.names) - set(FOLDERS) or any(count is not None and count < 1 for count in counts):
        parser.error("the studies are mnist and fashion, and every count is at least 1")
    studies = {
        name: Settings(
            False,
            FOLDERS[name],
            given.steps,
            given.seeds,
            given.checkpoints / f"{name}.checkpoints",
            given.device,
            given.timed,
        )
        for name in given.names or FOLDERS
    }
    if given.jobs:
        with ProcessPoolExecutor(given.jobs, get_context("spawn")) as pool:
            for job in [pool.submit(prepare, *work) for work in untimed_work(studies)]:
                job.result()
    for name, settings in studies.items():
        print(outcome := run_study(name, settings), flush=True)
        outcome.save(given.output, name, settings)


if __name__ == "__main__":
    main()
