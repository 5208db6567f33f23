"""What the studies rest on. `test_command` runs each of them."""

import math

import pytest
import torch
import torch.nn.functional as F
from problems import assert_same, mlp, regression, train
from test_fit import interrupt_at

import pontryagin as pt
from pontryagin.comparison.contest import Contest
from pontryagin.studies.image_race import Entrant
from pontryagin.studies.sine_problem import sine_data, sine_network


def test_a_contest_reads_finished_runs_and_repeats_none(tmp_path):
    trained = []

    def loss(output, target):
        trained.extend([None] * output.requires_grad)
        return F.mse_loss(output, target)

    def result(folder, lr=0.01):
        data = regression(), loss, regression(seed=1), regression(seed=2)
        return Contest(mlp, *data, batch_size=32, checkpoints=folder).result("adam", lr, 6, 1)

    plain, first, again = result(None), result(tmp_path), result(tmp_path)
    assert plain[:2] == first[:2] == again[:2] and again.run.history == first.run.history
    assert len(trained) == 12
    assert result(tmp_path, 0.02).test != first.test


def test_watched_curves_are_the_true_losses_and_resume_with_the_run(tmp_path):
    data, test, models = regression(), regression(seed=2), []

    def curves(loss, folder):
        def build():
            models.append(mlp())
            return models[-1]

        contest = Contest(build, data, loss, regression(seed=1), metric=F.mse_loss, checks=3, checkpoints=folder)
        contest.watched = {"training": data, "test": test}
        return contest.run("sgd", 0.01, 6, 0).curves

    whole = curves("mse", None)
    assert whole["step"] == [2, 4, 6]
    for name, (x, y) in {"training": data, "test": test}.items():
        assert whole[name][-1] == pytest.approx(F.mse_loss(models[0](x), y).item())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(pt.fit.__kwdefaults__, "checkpoint_seconds", 0)
        with pytest.raises(KeyboardInterrupt):
            curves(interrupt_at(4), tmp_path)
    resumed = curves("mse", tmp_path)
    assert resumed | {"seconds": None} == whole | {"seconds": None}
    assert curves(interrupt_at(1), tmp_path) == resumed


def test_fused_adam_resumes_a_channels_last_network_exactly(tmp_path):
    data = torch.randn(8, 1, 4, 4), torch.randn(8, 1)

    def fitted(loss, checkpoint):
        torch.manual_seed(0)
        model = pt.resnet_conv(1, 1, 3, 1, size=4).to(memory_format=torch.channels_last)
        return model, pt.fit(model, data, loss, optimizer="adam", steps=6, checkpoint=checkpoint, checkpoint_seconds=0)

    assert 0 < fitted(interrupt_at(3), tmp_path / "c")[1].steps < 6
    assert_same(fitted("mse", tmp_path / "c")[0], fitted("mse", None)[0], 0)


def test_seconds_come_from_timed_seeds_and_a_run_that_ended_early_has_no_last_loss():
    def seed(seconds, losses):
        return {"step": [1, 2][: len(losses)], "seconds": seconds, "test": losses}

    entrant = Entrant("sgd", 1, 2, [seed([1, 2], [5, 4]), seed([9, 18], [7, None]), seed([8, 16], [6, 3])], [2])
    assert entrant.curve("seconds", "test") == ([1, 2], [6, 4])
    entrant.seeds[2] = seed([8], [6])
    assert entrant.last("test") == [4, math.inf, math.inf]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("noise", "alike"), [(0.0, True), (0.005, False)])
def test_from_zero_only_noise_parts_the_units(noise, alike):
    model, (x, y) = sine_network("zeros", depth=3), sine_data(rows=20)
    train(model, pt.EMSA(model, perturbation=noise, extrapolate=False), x, y, 3)
    weights = torch.stack([stage.branch[0].weight.flatten() for stage in model[1:-1]])
    assert weights.abs().min() > 0 and (weights.std(1).max() < 1e-9) == alike
