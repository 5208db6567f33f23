"""Several processes, and processes that are killed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import regression
from rank_program import SHARDED, in_shards, sharing, weights_that_only_the_loss_uses

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
FIT = ["fit", "table.txt", "--steps", "30", "--width", "8", "--ensemble", "2", "--weight-decay", "0.1"]


@pytest.fixture
def table(tmp_path):
    """Classes that no linear fit tells apart, so that the deep networks count."""
    x = regression(300)[0]
    np.savetxt(tmp_path / "table.txt", np.c_[x, x[:, 0] * x[:, 1] > 0])


def test_two_ranks(tmp_path, float64):
    subprocess.run([*TORCHRUN, Path(__file__).with_name("rank_program.py"), tmp_path], check=True, timeout=240)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name in ("emsa", "adam", "fast-emsa", "ddp", "pooled", "resting", "constrained"):
        assert torch.equal(first[name], second[name]), name
    for name, tolerance in (("emsa", 1e-7), ("adam", 1e-7), ("fast-emsa", 0.02)):
        torch.testing.assert_close(first[name], sharing(name), rtol=0, atol=tolerance)
    for result in (first, second):
        torch.testing.assert_close(result["in the loss"], weights_that_only_the_loss_uses())
    assert sorted(torch.cat(first["rows"] + second["rows"]).flatten().tolist()) == list(range(8))
    assert first["uneven"] == second["uneven"] == 3
    assert (first["alone"], second["alone"]) == pytest.approx((-1, 1), abs=0.1)
    assert "same model and batches" in first["unequal"]
    for case in SHARDED:
        whole, halves = in_shards(case), (first["fsdp"][case], second["fsdp"][case])
        # Rounding picks the faintest directions of a low-rank factor. Without its rests the weights differ by 0.2.
        tolerance = 1e-3 if case == "renewed seldom" else 1e-8
        torch.testing.assert_close(
            halves[0]["weights"], whole["weights"], rtol=0, atol=tolerance, msg=f"{case}: {{}}".format
        )
        assert sorted(halves[0]["held"] + halves[1]["held"]) == sorted(whole["held"]), case
        assert bool(halves[1]["held"]) == (case != "an idle rank")
        assert halves[0]["rules"] == halves[1]["rules"] == whole["rules"]
    for words, message in first["not under fsdp"].items():
        assert words in message


def test_the_command_under_torchrun(command, table):
    done = subprocess.run(
        [*TORCHRUN, "-m", "pontryagin", *FIT, "-o", "run"], capture_output=True, text=True, timeout=240
    )
    assert done.stdout.count("Held-out") == 1, done.stderr
    assert "find_unused_parameters" not in done.stderr
    assert len(command("predict", "run", "table.txt").splitlines()) == 301


# Each run is forked, since the imports take longer than the fit.
KILLED_AT_SAVES = """
import glob, itertools, os, signal, sys, torch, torch._dynamo
from pontryagin.cli.main import main
from pontryagin.tabular import trainer
torch.set_num_threads(1)
trainer.CHECKPOINT_SECONDS, saves = 0, itertools.count(1)
def dying(descriptor):
    if glob.glob(f"run.unfinished/*/.{name}.*.{os.getpid()}.tmp") and next(saves) == count:
        os.ftruncate(descriptor, 10)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = dying
# The kills fall within the networks' fit, within their steps on all rows, and while the run is written.
for name, count in ("networks", 5), ("all-rows", 5), ("history", 1):
    if not os.fork():
        main(sys.argv[1:])
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -9, name
    assert not os.path.exists("run"), name
"""


def test_resume_after_kill_9_ends_bit_for_bit(command, table):
    command(*FIT, "-o", "whole")
    subprocess.run([sys.executable, "-c", KILLED_AT_SAVES, *FIT, "-o", "run", "--resume"], check=True, timeout=240)
    assert list(Path("run.unfinished/finished").iterdir())
    assert "--resume" in command(*FIT, "-o", "run", fails=True)
    assert "other data or options" in command(*FIT, "-o", "run", "--resume", "--seed", 1, fails=True)
    command(*FIT, "-o", "run", "--resume")
    assert Path("run/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()
    assert not Path("run.unfinished").exists()
