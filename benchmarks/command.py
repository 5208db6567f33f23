"""The command on its defaults: accuracy, time and memory, from its start to its exit.

python benchmarks/command.py [letter] [mnist] [scale]

`scale` takes about three minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np
from shared import DATA, save

from pontryagin.report.text import median_and_range

TABLES = DATA / "tables"
SHAPES = ((1000, 10), (1_000_000, 20), (5000, 2000))


def fit(*arguments):
    """The held-out score, the seconds from start to exit, and the peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pontryagin", "fit", *map(str, arguments), "--json", "-o", f"{folder}/run"]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            printed = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        return json.loads(printed)["scores"][0]["value"], time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def fit_split(file, test_rows, *arguments):
    lines = [line for line in file.read_text().splitlines() if line.strip()]
    with tempfile.TemporaryDirectory() as folder:
        for name, wanted in (("train", False), ("test", True)):
            rows = [line for number, line in enumerate(lines) if (number in test_rows) == wanted]
            Path(folder, name).write_text("\n".join(rows))
        return fit(Path(folder, "train"), "--test", Path(folder, "test"), *arguments)


def report(name, runs):
    scores, seconds, memory = zip(*runs, strict=True)
    print(f"{name}: mean {fmean(scores):.4f}, median {median_and_range(scores, '.4f')};", end=" ")
    print(f"{median_and_range(seconds)} s; {max(memory):.2f} GB", flush=True)
    return {"scores": scores, "seconds": seconds, "gigabytes": memory}


def letter():
    file, last = TABLES / "letter-recognition.data", range(16_000, 20_000)
    return report("letter", [fit_split(file, last, "--target", 0, "--seed", seed) for seed in range(3)])


def mnist():
    return report("mnist", [fit(DATA / "mnist", "--seed", seed) for seed in range(3)])


def scale():
    """The noise is 0.1, and a linear fit scores 0.54."""
    results = {}
    for rows, columns in SHAPES:
        x = np.random.default_rng(0).normal(size=(rows, columns))
        x[:, -1] = np.sin(x[:, 0] * x[:, 1]) + x[:, 2] + 0.1 * x[:, -1]
        with tempfile.TemporaryDirectory() as folder:
            np.savetxt(file := Path(folder, "table.csv"), x, "%.6f", ",")
            del x
            name = f"{rows:,} × {columns:,}"
            results[name] = report(name, [fit(file, "--seed", seed) for seed in range(3)])
    return results


if __name__ == "__main__":
    for part in (letter, mnist, scale):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            save(f"command-{part.__name__}", part())
