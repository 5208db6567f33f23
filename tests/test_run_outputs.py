"""What a finished run gives besides its predictions: intervals, probabilities, its report and an ONNX file."""

import io
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from released_models import RELEASED

import pontryagin as pt
from pontryagin.data.problem import Reading, load_problem
from pontryagin.data.table import Spelling
from pontryagin.sklearn import PontryaginClassifier
from pontryagin.tabular.job import fit_to_folder
from pontryagin.tabular.recipe import Recipe
from pontryagin.tabular.scores import outputs_of

READING = Reading(("price", "grade"), spelling=Spelling(missing=("-200",)))
pytestmark = pytest.mark.filterwarnings("ignore:.*(far outside|rare or absent)")


def houses(rows, seed):
    rng = np.random.default_rng(seed)
    size, city = rng.uniform(1, 3, rows), rng.choice(["Oslo", "São Paulo", "Bern"], rows)
    frame = pd.DataFrame({"size (m²)": size, "city": city, "noise": rng.normal(size=rows), "pool": size > 2.5})
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 100, rows), "D")
    frame["price"] = 1000 + 100 * np.sin(3 * size) + 40 * (city == "Oslo") + 5 * rng.normal(size=rows)
    frame["grade"] = np.where(size + 0.2 * rng.normal(size=rows) > 2, "high", "low")
    frame.loc[::20, "noise"], frame.loc[1::50, "noise"], frame.loc[2::30, "city"] = np.nan, 9999, None
    return frame


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    houses(280, 0).to_csv(folder / "table.csv", index=False)
    houses(2000, 1).to_csv(folder / "new.csv", index=False)
    fit_to_folder(folder / "table.csv", folder / "run", READING, Recipe(steps=100, width=16, ensemble=2))
    return folder


@pytest.fixture
def run(fitted, tmp_path, command):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    return pt.load_run("run")


def test_intervals_and_probabilities(run, command):
    text = command("predict", "run", "new.csv", "--interval", 0.9, "--probabilities")
    found, truth = pd.read_csv(io.StringIO(text)), pd.read_csv("new.csv")
    assert list(found) == ["price", "price_low", "price_high", "grade", "grade_high", "grade_low"]
    assert 0.85 < truth.price.between(found.price_low, found.price_high).mean() < 0.96
    assert (found.grade == "high").equals(found.grade_high > found.grade_low)
    assert np.average(truth.grade == "high", weights=found.grade_high) == pytest.approx(
        np.average(found.grade_high, weights=found.grade_high), abs=0.05
    )
    assert "between 0 and 1" in command("predict", "run", "new.csv", "--interval", 90, fails=True)
    assert "--interval is for numbers" in command(
        "predict", RELEASED / "image-run", RELEASED / "pictures", "--interval", 0.9, fails=True
    )
    Path("run/uncertainty.safetensors").write_bytes(b"")
    assert "uncertainty.safetensors does not match" in command("predict", "run", "new.csv", fails=True)


def test_the_score_is_from_before_the_model_learnt_the_held_out_rows(run, command):
    x, y = load_problem("table.csv", READING, 0).test
    after = np.sqrt(np.mean((outputs_of(run.model, x)[:, 0] - y[:, 0]) ** 2)) * run.encoding.targets[0].scale
    price, grade = run.summary["scores"]
    assert run.summary["learnt_held_out"] and after < 0.95 * price["value"]

    command("inspect", "run")
    page = Path("run/report.html").read_text("utf-8")
    assert f"RMSE {price['value']:.4g}" in page
    matrix, inputs = (page.split(title)[1].split("</table>")[0] for title in ("Confusion matrix", "Which inputs"))
    counts = [int(cell.replace("·", "0")) for cell in re.findall(r"<td>([\d·]+)</td>", matrix)]
    assert (counts[0] + counts[3]) / sum(counts) == pytest.approx(grade["value"]) and sum(counts) == len(x)
    shares = {name: float(share) for name, share in re.findall(r"<tr><td>(.*?)</td><td>([\d.]+)%", inputs)}
    assert shares["size (m²)"] > shares["city"] > 1 > shares["noise"]


def test_onnx_runtime_agrees_with_predict(run, command):
    new = houses(200, 2)
    new.loc[3:7, "city"] = ["OSLO", "são paulo", "Lima", "", "NA"]
    new.loc[8:11, "size (m²)"] = [np.nan, -200, 1e6, np.inf]
    new.loc[12, "day"] = pd.NaT
    command("export", "run", "-o", "model.onnx")
    assert "--overwrite" in command("export", "run", "-o", "model.onnx", fails=True)
    assert str(Path(pt.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    columns = {name: new[name].to_numpy() for name in ("size (m²)", "noise")}
    columns["day"] = ((new.day - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    columns |= {"city": new.city.fillna("").to_numpy(object), "pool": np.where(new.pool, "yes", "False")}
    session, truth = onnxruntime.InferenceSession("model.onnx"), run.predict(new, probabilities=True)
    for rows in (slice(None), slice(1)):
        price, grade, chances = session.run(None, {name: column[rows] for name, column in columns.items()})
        np.testing.assert_allclose(price, truth.price[rows], atol=0.01)
        np.testing.assert_allclose(chances, truth[["grade_high", "grade_low"]][rows], atol=1e-4)
        assert grade.tolist() == truth.grade[rows].tolist()


def test_an_older_run_on_images_exports_too(command):
    command("export", RELEASED / "image-run", "-o", "model.onnx")
    pixels = pt.load_run(RELEASED / "image-run").open(RELEASED / "pictures").pixels.astype(np.float32)
    labels, _ = onnxruntime.InferenceSession("model.onnx").run(None, {"image": pixels})
    assert labels.tolist() == pd.read_csv(RELEASED / "image-run.csv").label.tolist()


def test_names_stay_apart_and_whole_numbers_are_categories_with_or_without_a_point_or_zeros(command):
    codes = np.tile([10, 20, 30], 8)
    x = pd.DataFrame({"code": pd.Categorical(codes * 1.0), "kind_probabilities": np.tile([0.0, 1], 12)})
    x["zip"] = pd.Categorical([f"{code:05}" for code in codes])
    PontryaginClassifier().fit(x, pd.DataFrame({"kind": codes, "kind_10": codes % 20})).save("run")
    found = pt.load_run("run").predict(x, probabilities=True)
    assert list(found)[:5] == ["kind", "kind_10.1", "kind_20", "kind_30", "kind_10"] and found.columns.is_unique
    assert found.kind_10.tolist() == (codes % 20).tolist()
    command("export", "run", "-o", "model.onnx")
    columns = {"code": codes.astype(str).astype(object), "kind_probabilities": x.kind_probabilities.to_numpy()}
    columns["zip"] = columns["code"]
    (chances,) = onnxruntime.InferenceSession("model.onnx").run(["kind_probabilities.1"], columns)
    np.testing.assert_allclose(chances, found.iloc[:, 1:4], atol=1e-4)
