"""The recipe for tables, through scikit-learn's interface."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import pontryagin as pt
from pontryagin.data.problem import Split
from pontryagin.data.targets import Target
from pontryagin.models.networks import Architecture
from pontryagin.sklearn import PontryaginClassifier, PontryaginRegressor
from pontryagin.tabular import smooth_fit
from pontryagin.tabular.folds import Rows
from pontryagin.tabular.linear_fit import LinearFit

QUICK = {"steps": 40, "width": 16, "ensemble": 2, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:Column .* far outside")


@pytest.fixture
def no_smooth(monkeypatch):
    """They take most of the time of a small fit."""
    monkeypatch.setattr(smooth_fit, "MOST_INPUTS", 0)


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.mark.parametrize("kind", [PontryaginRegressor, PontryaginClassifier])
def test_scikit_learns_checks(kind, no_smooth):
    check_estimator(kind(steps=1, width=2, depth=1, ensemble=1))


def test_a_grid_search_over_a_pipeline(no_smooth, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    pipeline = make_pipeline(StandardScaler(), PontryaginClassifier(**QUICK))
    search = GridSearchCV(pipeline, {"pontryaginclassifier__steps": np.array([1, 60])}, cv=2).fit(x, x.prod(1) > 0)
    assert search.best_params_ == {"pontryaginclassifier__steps": 60} and search.best_score_ > 0.8
    search.best_estimator_[-1].save(tmp_path / "run")
    assert PontryaginClassifier.load(tmp_path / "run").predict(x).dtype == bool


@pytest.mark.parametrize("classes", [[], ["a", "b", "c"]], ids=["ridge", "logistic"])
def test_the_linear_part_is_scikit_learns(classes):
    rng = np.random.default_rng(0)
    x, weights = (rng.normal(size=(90, 4)) @ rng.normal(size=(4, 4)) + 1).astype(np.float32), rng.uniform(0, 2, 90)
    y = x[:, 0] + rng.normal(size=90)
    y = (np.digitize(y, np.quantile(y, [0.3, 0.6])) if classes else y).astype(np.float32)
    rows = Rows.dealt(Split(x, y[:, None]), weights, [Target("y", classes)], 5, 0)
    (part := LinearFit.fitted(rows, 5)).learn(rows.whole(None))
    found, penalty, weights = part.networks[0](rows.x).detach(), float(part.penalties), weights / weights.mean()
    if classes:
        truth = LogisticRegression(C=0.5 / penalty, tol=1e-9).fit(x, y, weights).predict_proba(x)
        np.testing.assert_allclose(found.softmax(1), truth, atol=0.01)
    else:
        np.testing.assert_allclose(found[:, 0], Ridge(penalty).fit(x.astype(float), y, weights).predict(x), atol=1e-3)


def test_clean_runs_are_fitted_closely_and_doubted_outside_and_in_a_gap():
    def simulate(x):
        return np.sin(2 * x[:, 0]) * np.exp(x[:, 1] / 2)

    x = np.random.default_rng(0).uniform(-1, 1, (1200, 3))
    x[:, 0] += np.sign(x[:, 0])
    state = torch.get_rng_state()
    model = PontryaginRegressor(random_state=0).fit(x[:150], simulate(x[:150]))
    assert torch.equal(state, torch.get_rng_state())
    mean, inside = model.predict(x[150:], return_std=True)
    assert rmse(mean, simulate(x[150:])) < 2e-3
    gap, near, far, wild = model.predict([[0, 0, 0], [1.5, 1.5, 0], [1.5, 2.9, 0], [1.5, 50, 0]], return_std=True)[1]
    assert 3 * np.median(inside) < min(gap, near) and 3 * near < far < wild


def test_noise_is_not_learnt_and_intervals_follow_it(no_smooth):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4600, 4))
    noise = 0.4 * np.exp(x[:, 0])
    y = 3 * x[:, 0] + noise * rng.normal(size=len(x))
    (x, new), (y, truth), noise = np.split(x, [600]), np.split(y, [600]), noise[600:]
    model = PontryaginRegressor(**QUICK).fit(x, y)
    mean, deviation = model.predict(new, return_std=True)
    assert rmse(mean, truth) < 1.04 * rmse(LinearRegression().fit(x, y).predict(new), truth)
    assert np.median(np.abs(np.log(deviation / noise))) < 0.15
    for level in (0.5, 0.9):
        low, high = model.predict_interval(new, level)
        luck = 2.5 * np.sqrt(level * (1 - level) / 240)  # Two folds calibrate it.
        assert np.mean((low < truth) & (truth < high)) == pytest.approx(level, abs=luck)


def coverage_from_ten_rows(seed, inputs):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(510, inputs))
    y = x.sum(1) / inputs**0.5 + 0.5 * rng.normal(size=len(x))
    low, high = PontryaginRegressor(random_state=0).fit(x[:10], y[:10]).predict_interval(x[10:])
    return np.mean((low < y[10:]) & (y[10:] < high))


def test_intervals_from_ten_rows_allow_for_the_choices_made_on_them(no_smooth):
    coverages = [coverage_from_ten_rows(seed, 1 + seed % 4) for seed in range(12)]
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.06)  # Two standard errors


def test_networks_that_pass_through_every_row_are_judged_on_their_folds(monkeypatch):
    monkeypatch.setattr(smooth_fit, "_ROUNDS", 6)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(10, 8)).astype(np.float32), rng.normal(size=(10, 1)).astype(np.float32)
    rows = Rows.dealt(Split(x, y), None, [Target("y")], 5, 0)
    (part := smooth_fit.SmoothFit.begun(rows, 0)).grow(rows, 5)
    part.learn(rows.whole(None))
    assert rmse(part.networks[0](rows.x.double()).detach().numpy(), y) < 0.05
    assert len(part.networks) == 5 and rmse(part.unseen.numpy(), y) > 0.5 * y.std()


def test_a_lone_sound_network_keeps_the_next_best_to_disagree_with():
    posteriors = [smooth_fit._Posterior(Architecture("mlp", 2, 1, "tanh"), 1) for _ in range(3)]
    for posterior, error in zip(posteriors, (1000.0, 1.0, 99.0), strict=True):
        posterior.error, posterior.spare = error, 50
    part = smooth_fit.SmoothFit("smooth", [], [], torch.empty(0), posteriors=posteriors, fold_errors=[1.0] * 3)
    assert part._keep_the_sound() == [1] and part.networks == [posteriors[1].network, posteriors[2].network]
    assert part.portions.tolist() == pytest.approx([0.99, 0.01])


def test_classes_that_luck_keeps_apart_do_not_lose_their_penalty():
    rng = np.random.default_rng(0)
    y = np.arange(60, dtype=np.float32)[:, None] % 2
    x = (rng.normal(size=(60, 4)).clip(-1, 1) + 2 * y).astype(np.float32)
    assert 0.02 < LinearFit.fitted(Rows.dealt(Split(x, y), None, [Target("y", ["a", "b"])], 5, 0), 5).penalties <= 0.5


@pytest.mark.parametrize("network", [None, "mlp"])
def test_probabilities_are_near_the_true_ones(network):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    chance = 1 / (1 + np.exp(-2 * x[:, 0] * x[:, 1]))
    y = np.where(rng.random(3000) < chance, "yes", "no")
    model = PontryaginClassifier(**QUICK | {"steps": 100}, network=network).fit(x[:800], y[:800])
    assert log_loss(y[800:], model.predict_proba(x[800:])) < log_loss(y[800:], chance[800:]) + 0.04


@pytest.mark.parametrize("network", [None, "mlp"])
def test_weights_decide_between_rows_that_disagree(network):
    x, y = np.random.default_rng(0).normal(size=(200, 1)), np.arange(200) % 2
    model = PontryaginRegressor(**QUICK, network=network).fit(x, y, sample_weight=0.5 + 4 * y)
    assert model.predict(x).mean() == pytest.approx(0.9, abs=0.04)


def test_a_raw_frame_with_several_targets_from_fit_to_the_command(command, no_smooth):
    rng = np.random.default_rng(0)
    size, days = rng.uniform(0, 10, 300), pd.Series(pd.date_range("2024-01-01", periods=300))
    x = pd.DataFrame({"size": size, "city": rng.choice(["Oslo", "Bern", None], 300), "day": days})
    x["code"] = pd.Categorical(rng.choice([10, 20, 30], 300))
    y = pd.DataFrame({"price": 5 * size + 30 * (x.city == "Oslo") + 20 * (x.code == 20), "tax": days.index * 1e-6})
    y["fee"] = 2.5
    x.index = pd.Index(x.index[::-1], name="key")
    model = PontryaginRegressor(**QUICK).fit(x, y)
    kinds = [column["read_as"] for column in model.run_.summary["columns"]]
    assert kinds == ["number", "category", "date", "category", "target", "target", "target"]
    predicted = model.predict(x[x.columns[::-1]].assign(extra=1))
    np.testing.assert_allclose(predicted / y.max().to_numpy(), y / y.max(), atol=1e-3)
    with pytest.raises(ValueError, match="'city'"):
        model.predict(x.drop(columns="city"))

    model.save("run")
    with pytest.raises(ValueError, match="overwrite=True"):
        model.save("run")
    loaded = PontryaginRegressor.load("run")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict(x, return_std=True), model.predict(x, return_std=True))
    with pytest.raises(ValueError, match="load_run"):
        PontryaginClassifier.load("run")
    x.join(y.set_axis(x.index)).to_csv("new.csv", index=False)
    command("predict", "run", "new.csv", "-o", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv"), predicted, atol=1e-3)
    assert "--data" in command("inspect", "run", fails=True)
    assert "Wrote" in command("inspect", "run", "--data", "new.csv")


def test_the_commands_run_loads_with_its_classes_as_scikit_learn_orders_them(command):
    x = pd.DataFrame({"size": np.linspace(0, 1, 60)})
    x.assign(kind=np.where(x["size"] > 0.5, "type 10", "type 2")).to_csv("table.csv", index=False)
    command("fit", "table.csv", "-o", "run", "--steps", 5, "--ensemble", 1)
    model = PontryaginClassifier.load("run")
    assert list(model.classes_) == ["type 10", "type 2"]
    assert model.predict(x[-1:]) == ["type 10"] and model.predict_proba(x[-1:])[0, 0] > 0.9


def test_no_message_below_the_command_names_a_flag():
    sources = [file for file in Path(pt.__file__).parent.rglob("*.py") if file.parent.name != "cli"]
    assert [file.name for file in sources if re.search(r" --[a-z]| -o\b", file.read_text("utf-8"))] == []
    with pytest.raises(ValueError, match="`width` must be"):
        PontryaginRegressor(width=0).fit([[1], [2]], [1, 2])


def linear_table():
    x = np.random.default_rng(0).normal(size=(24, 3))
    return x, x @ [1, 2, 3]


@pytest.mark.parametrize(("fitted", "given"), [([0, 1, 2], [2, 1, 0]), ([2, 1, 0], [0, 1, 2]), ([0, 2], [0, 1, 2])])
def test_columns_that_are_named_by_numbers_go_by_name(fitted, given, no_smooth):
    frame = pd.DataFrame(linear_table()[0])
    y = frame[0] + 3 * frame[2]
    model = PontryaginRegressor().fit(frame[fitted], y)
    for x in (frame[given], frame[given].assign(extra=1), frame[fitted].to_numpy()):
        np.testing.assert_allclose(model.predict(x), y, atol=0.01)
    np.testing.assert_allclose(model.run_.predict(frame[[2, 1, 0]]).y, y, atol=0.01)


def test_an_array_with_a_constant_column_is_predicted(no_smooth):
    x, y = linear_table()
    x = np.c_[np.ones(len(x)), x]
    np.testing.assert_allclose(PontryaginRegressor().fit(x, y).predict(x), y, atol=0.01)


@pytest.mark.parametrize("names", [["a+b", "a-b", "c"], ["x", "X", "c"]])
def test_a_column_does_not_stand_in_for_one_that_is_spelled_alike(names, no_smooth):
    x, y = linear_table()
    model = PontryaginRegressor().fit(frame := pd.DataFrame(x, columns=names), y)
    np.testing.assert_allclose(model.predict(frame.rename(columns={"c": "C"})), y, atol=0.01)
    with pytest.raises(ValueError, match=re.escape(f"lacks the column {names[1]!r},")):
        model.predict(frame.drop(columns=names[1]))


@pytest.mark.parametrize(
    "cells",
    [["NA", "EU", "APAC"], ["NA", "EU", "Asia"], pd.to_timedelta([0, 12, 24], "h"), np.float32([-999.9, 1, 2])],
    ids=["NA as a code", "NA as a gap", "durations", "a marker in float32"],
)
def test_a_row_is_read_alike_whatever_rows_are_beside_it(cells, no_smooth):
    x, y = pd.DataFrame({"cell": np.tile(cells, 8)}), np.tile([0.0, 1, 2], 8)
    model = PontryaginRegressor(missing=-999.9).fit(x, y)
    for rows in (1, 2, 3):
        np.testing.assert_allclose(model.predict(x[:rows]), y[:rows], atol=0.01)


def test_what_would_be_lost_is_named(no_smooth):
    x, y = linear_table()
    with pytest.warns(UserWarning, match="Left out .*: 'dose'"):
        PontryaginRegressor().fit(pd.DataFrame({"dose": range(len(y)), "size": y}), y)
    with pytest.raises(ValueError, match="durations"):
        PontryaginRegressor().fit(x, pd.to_timedelta([None, *y[1:]], "s"))


def test_a_fit_neither_needs_nor_changes_the_callers_state(monkeypatch):
    seeds, x = [], np.random.default_rng(0).normal(size=(30, 1))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    monkeypatch.setattr(smooth_fit, "_ROUNDS", 1)
    with torch.inference_mode():
        for network in (None, "mlp"):
            PontryaginRegressor(**QUICK | {"steps": 2, "width": 4.0}, network=network).fit(x, np.sign(x[:, 0]))
    assert seeds == []
