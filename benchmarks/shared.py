"""What the benchmarks share: where the data is, and how results are kept."""

import os
import platform
from pathlib import Path

import torch

from pontryagin.files import write_json

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("PONTRYAGIN_DATA", ROOT.parent / "shared" / "data"))
FASHION = Path(os.environ.get("PONTRYAGIN_FASHION", "/usr/share/datasets/fashion-mnist"))
RESULTS = ROOT / "benchmarks" / "results"


def save(name, results):
    machine = {"processor": platform.machine(), "cores": os.cpu_count(), "threads": torch.get_num_threads()}
    write_json({"machine": machine | {"torch": torch.__version__}, "results": results}, RESULTS / f"{name}.json")
