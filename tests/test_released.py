"""What a released version stored keeps opening."""

import json
import shutil
from statistics import fmean

import pandas as pd
import pytest
import torch
from problems import regression, train
from released_models import METHODS, RELEASED, dense, hidden_layers

import pontryagin as pt
from pontryagin.training.storage import load_checkpoint


@pytest.fixture
def copied(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("run", "data"),
    [("table-run", "table.csv"), ("image-run", "pictures"), ("ternary-run", "table.csv"), ("table-run-2", "table.csv")],
)
def test_a_run_folder_gives_the_predictions_that_it_gave(run, data, command, copied):
    command("predict", run, data, "-o", "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(f"{run}.csv"), rtol=1e-5)


def test_a_run_folder_gives_the_intervals_and_probabilities_that_it_gave(command, copied):
    command("predict", "table-run-3", "table.csv", "--interval", 0.9, "--probabilities", "-o", "now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("table-run-3.csv"), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("run", ["table-run", "table-run-2"])
def test_a_run_folder_can_be_inspected_but_has_no_intervals(run, command, copied, tmp_path):
    command("inspect", run)
    assert "price" in (tmp_path / run / "report.html").read_text()
    assert "Fit it again" in command("predict", run, "table.csv", "--interval", 0.9, fails=True)


@pytest.mark.parametrize("run", ["stopped-run", "stopped-run-2"])
def test_an_interrupted_command_carries_on(run, command, copied):
    before = load_checkpoint(RELEASED / f"{run}.unfinished/checkpoints/member-1.safetensors")["run"]["history"]
    network = "--width 8 --depth 2 --ensemble 1 --network mlp --activation gelu --weight-decay 0.1"
    command(*f"fit table.csv --target price --drop grade --steps 120 {network} -o {run} --resume".split())
    losses = pt.load_run(run).histories[0]["loss"]
    assert losses[:60] == before["loss"]
    assert max(losses[60:]) < 1.5 * max(losses[50:60])
    assert losses[-1] < losses[59]


def test_a_checkpoint_carries_on_without_a_jump(copied, tmp_path):
    then, path = json.loads((RELEASED / "checkpoint.json").read_bytes())["loss"], tmp_path / "checkpoint.safetensors"
    run = pt.fit(dense(), regression(), val=regression(seed=1), steps=120, batch_size=64, checkpoint=path)
    now = run.history["loss"]
    assert now[:61] == pytest.approx(then[:61], rel=1e-4)
    assert max(now[60:]) < 1.5 * max(then[50:])
    assert fmean(now[-10:]) < min(2 * fmean(then[-10:]), fmean(then[50:60]))


@pytest.mark.parametrize("name", METHODS)
def test_optimizer_state_carries_on_without_a_jump(name):
    (build, make), saved = METHODS[name], load_checkpoint(RELEASED / f"state-{name}.safetensors")
    (model := build()).load_state_dict(saved["model"])
    (optimizer := make(model)).load_state_dict(saved["optimizer"])
    then = saved["next_losses"]
    now = train(model, optimizer, *regression(), len(then))
    assert now[0] == pytest.approx(then[0], rel=1e-4)
    assert max(now) < 2 * max(then)
    assert min(now[len(now) // 2 :]) < max(now[0], 1.5 * min(then))


def test_packed_weights_load_to_the_same_outputs():
    saved, model = load_checkpoint(RELEASED / "packed-outputs.safetensors"), hidden_layers()
    pt.load_packed(model, RELEASED / "packed.safetensors")
    torch.testing.assert_close(model.state_dict(), saved["model"], rtol=0, atol=0)
    torch.testing.assert_close(model(regression()[0]), saved["outputs"])
