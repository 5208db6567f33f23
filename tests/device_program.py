"""Run by `test_devices` in a process of its own, since the pretend device cannot be taken away again."""

from dataclasses import astuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pretend_device import BACKEND, DEVICE
from problems import Wired, flat, mlp, regression
from test_fit import interrupt_at
from torch import nn

import pontryagin as pt
from pontryagin.studies import image_race
from pontryagin.studies.outcome import Settings
from pontryagin.training.methods import METHODS, Method


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def test_the_device_is_as_strict_as_a_real_one():
    there = torch.ones(2, device=DEVICE)
    for misuse in (there.double, there.numpy, lambda: there + torch.ones(2)):
        with pytest.raises((TypeError, RuntimeError)):
            misuse()


@pytest.mark.parametrize("method", ["adamw", "emsa", "fast-emsa"])
@pytest.mark.parametrize(("first", "then"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_a_checkpoint_carries_on_on_another_device(method, first, then, tmp_path):
    def fit(device, loss, **options):
        model = small().to(device)
        options |= {"val": regression(16, seed=1), "optimizer": method, "steps": 4, "checkpoint_seconds": 0}
        return pt.fit(model, regression(16), loss, **options), flat(model).cpu()

    whole, weights = fit("cpu", "mse")
    assert 0 < fit(first, interrupt_at(4), checkpoint=tmp_path / "c")[0].steps < 4
    resumed, resumed_weights = fit(then, "mse", checkpoint=tmp_path / "c")
    assert resumed.history["loss"] == pytest.approx(whole.history["loss"], rel=1e-3)
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=1e-3)


def test_the_devices_generator_is_resumed_unless_another_kind_of_device_saved_it(tmp_path):
    def resumed_from(state):
        BACKEND.random_state = state
        pt.fit(mlp().to(DEVICE), regression(8), optimizer="sgd", steps=1, checkpoint=tmp_path / "c")
        return BACKEND.random_state.tolist()

    resumed_from(torch.full((16,), 7, dtype=torch.uint8))
    assert resumed_from(torch.zeros(16, dtype=torch.uint8)) == [7] * 16
    assert resumed_from(torch.zeros(44, dtype=torch.uint8)) == [0] * 44


def test_the_analyses_agree_with_the_cpus():
    def examined(device):
        torch.manual_seed(0)
        gain, weights = torch.tensor([2.0], device=device), torch.tensor([0.3, 0.7], device=device)
        scaling = Wired(lambda _, x: x * gain + torch.ones(2, device=device))
        model, (x, y) = pt.resnet_mlp(4, 2, 3, 2).append(scaling).to(device), regression(16)
        loss = lambda output, target: (F.cross_entropy(output, target) * weights).sum()  # noqa: E731
        labels = (y[:, 0] > 0).long()
        seen, sweep = pt.analysis.examine(model, x, labels, loss), pt.trajectory(model, x, labels, loss)
        assert seen.gradients.ok
        assert pt.inspect(model, x, y.repeat(1, 2)).findings
        figures = [*astuple(seen.curvature)[:3], *(size for stage in seen.stages for size in astuple(stage)[1:])]
        figures += [*seen.lesion.without.values(), *seen.paths.mean_norms, *seen.correlation.neighbours.values()]
        return figures + sweep.hamiltonians.tolist()

    assert examined(torch.device(DEVICE)) == pytest.approx(examined(torch.device("cpu")), rel=1e-3)


def test_an_image_study_runs_there_as_on_the_cpu(tmp_path, monkeypatch):
    """There the residual convolutions are solved together."""
    monkeypatch.setattr(image_race, "resnet_conv", lambda *given, size: pt.resnet_conv(*given, 2, 2, size=size))
    monkeypatch.setitem(METHODS, "emsa", Method(lambda model, *_: pt.EMSA(model, iterations=2), 1.0))
    x, y = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8), np.arange(40) % 2
    np.savez(tmp_path / "images.npz", x_train=x, y_train=y, x_test=x[:8], y_test=y[:8])

    def entrant(device):
        settings = Settings(True, tmp_path / "images.npz", 1, checkpoints=tmp_path, device=device)
        return image_race.ImageRace("mnist", settings).enter("emsa")

    there, here = entrant(str(DEVICE)), entrant("cpu")
    assert there.seconds != here.seconds
    for split in image_race.SPLITS:
        assert there.last(split) == pytest.approx(here.last(split), rel=1e-3)


def test_a_stall_is_seen_there():
    model = pt.initialise(small(), "zeros").to(DEVICE)
    with pytest.warns(UserWarning, match="stalled"):
        pt.fit(model, regression(), optimizer="nesterov", tolerance=0.5)
