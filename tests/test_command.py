import gzip
import hashlib
import io
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pontryagin as pt
from pontryagin.data import named
from pontryagin.studies.catalogue import STUDIES

QUICK = ("--steps", 80, "--ensemble", 1, "--network", "mlp", "--width", 16, "--weight-decay", 0.1)


@pytest.fixture
def shop(tmp_path):
    rng = np.random.default_rng(0)
    size, colour = rng.uniform(0, 10, 300), rng.choice(["red", "green", "blue"], 300)
    frame = pd.DataFrame({"order id": rng.permutation(300) + 1000, "size": size, "colour": colour, "branch": 7})
    frame["note"] = [f"note {n}" for n in range(300)]
    frame["gaps"] = np.where(rng.random(300) < 0.2, np.nan, rng.random(300))
    frame["grade"] = np.digitize(size, [3, 7])
    frame["price"] = 5000 + 100 * size + 400 * (colour == "red")
    frame.loc[:4, "price"] = np.nan
    frame.to_csv(tmp_path / "shop.csv", index=False)
    return frame


def predictions(command, *arguments):
    return pd.read_csv(io.StringIO(command("predict", *arguments)))


@pytest.mark.parametrize("weights", [("binary",), ("ternary", "--sparsity", 0.8), ("sparse",)], ids=str)
def test_a_packed_run(command, shop, weights):
    printed = command("fit", "shop.csv", "-t", "price", "-o", "run", *QUICK, "--width", 128, "--weights", *weights)
    run, size = pt.load_run("run"), Path("run/weights.safetensors").stat().st_size
    as_float = sum(parameter.nbytes for parameter in run.model.parameters())
    assert f"{size:,} bytes" in printed and size < as_float / 4
    assert run.summary["bytes"] == {"stored": size, "as_float": pytest.approx(as_float, rel=0.01)}
    assert run.histories[0]["sparsity"][-1] >= {"binary": 0, "ternary": 0.8, "sparse": 0.9}[weights[0]]
    assert (predictions(command, "run", "shop.csv").price - shop.price).abs().mean() < 40
    assert "report.html" in command("inspect", "run")


@pytest.mark.parametrize(
    "options",
    [
        ("--sparsity", 0.5),
        ("--weights", "sparse", "--sparsity", 90),
        ("--weights", "binary", "--method", "adam"),
        ("--weights", "sparse", "--width", 2, "--sparsity", 0.999),
    ],
)
def test_impossible_weights(command, shop, options):
    assert options[-2].strip("-") in command("fit", "shop.csv", "-o", "run", *options, fails=True)
    assert not Path("run").exists()


def test_a_table_from_fit_to_predict(command, shop):
    summary = json.loads(
        command("fit", "shop.csv", "-t", "PRICE", "-t", 6, "-o", "run", "--json", *QUICK, "--steps", 200)
    )
    assert [(column["read_as"], column["detail"]) for column in summary["columns"] if column["name"] != "gaps"] == [
        ("unused", "an identifier"),
        ("number", ""),
        ("category", "3 values"),
        ("unused", "constant"),
        ("unused", "an identifier or free text"),
        ("target", "classification, 3 classes"),
        ("target", "regression"),
    ]
    assert summary["rows"] == {"train": 251, "held_out": 44, "no_target": 5}
    price, grade = summary["scores"]
    assert price["value"] < price["constant_guess"] / 4
    assert grade["value"] > 0.9 > 0.6 > grade["constant_guess"]

    command("predict", "run", "shop.csv", "-o", "out.csv")
    whole = pd.read_csv("out.csv")
    assert (list(whole), len(whole)) == (["price", "grade"], 300)
    assert (whole["price"] - shop["price"]).abs().mean() < 60
    assert (whole["grade"] == shop["grade"]).mean() > 0.9
    pd.testing.assert_frame_equal(pt.load_run("run").predict(shop), whole)

    other = (
        shop[["gaps", "colour", "size"]].assign(extra=1, colour=shop["colour"].str.upper()).rename(columns=str.title)
    )
    other.to_csv("other.csv", index=False, sep=";", decimal=",")
    pd.testing.assert_frame_equal(predictions(command, "run", "other.csv"), whole)
    other[:1].assign(Colour="mauve").to_csv("unseen.csv", index=False)
    with pytest.warns(UserWarning, match="mauve"):
        assert 4000 < pt.load_run("run").predict("unseen.csv")["price"].item() < 7000
    other.drop(columns="Size").to_csv("short.csv", index=False)
    assert "'size'" in command("predict", "run", "short.csv", "-o", "none.csv", fails=True)
    assert not Path("none.csv").exists()
    assert "Choose another -o" in command("predict", "run", "shop.csv", "-o", "shop.csv", fails=True)


def test_a_row_predicts_the_same_however_it_arrives(command):
    rows = [
        f"{n};{['Good', 'Average'][n % 2]};{n % 9 + 1}.{n:03};{n % 7},5;{n % 3 == 0};{n % 50}%;{n % 9}"
        for n in range(99)
    ]
    Path("t.csv").write_text("\n".join([";state;km;mass;pool;rate;y", *rows]))
    command("fit", "t.csv", "--task", "regression", "-o", "run", *QUICK)
    run = pt.load_run("run")
    row = {"state": "Average", "km": 4500, "mass": 5, "pool": 1, "rate": 0.45}
    for text in ("state;km;mass;pool;rate\nGood;1;1;no;1%\n", "Good;;;;\n"):
        Path("new.csv").write_text(text + "Average;4.500;5;yes;45%\n")
        first, second = run.predict("new.csv")["y"]
        assert second == pytest.approx(run.predict(row)["y"].item()) != first
    gap = run.predict(row | {"mass": np.nan})["y"].item()
    assert run.predict(row | {"mass": -200}, missing="-200")["y"].item() == gap != run.predict(row)["y"].item()
    Path("link.csv").symlink_to("real.csv")
    command("predict", "run", "new.csv", "-o", "link.csv")
    assert len(pd.read_csv("real.csv")) == 2
    for output in ("t.csv", "run/curves.png", "out.xlsx"):
        assert "-o" in command("predict", "run", "new.csv", "-o", output, fails=True)
    Path("run/notes.txt").touch()
    assert "notes.txt" in command("fit", "t.csv", "-o", "run", "--overwrite", fails=True)


def test_the_default_recipe_does_not_memorise_a_small_noisy_table(command):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 6))
    table = np.c_[x, x[:, 0] + rng.normal(size=1200)]
    np.savetxt("train.txt", table[:200])
    np.savetxt("test.txt", table[200:])
    summary = json.loads(command("fit", "train.txt", "--test", "test.txt", "-o", "run", "--json"))
    assert summary["scores"][0]["value"] < 1.15  # The noise is 1, and a constant guess scores 1.41.
    np.savetxt("inputs.txt", x[200:])
    errors = predictions(command, "run", "inputs.txt")["6"] - table[200:, -1]
    assert not summary["learnt_held_out"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(summary["scores"][0]["value"], rel=1e-4)


@pytest.mark.parametrize("method", ["emsa", "gradient-msa", "AdamW"])
def test_other_methods(method, command, shop):
    steps = {"emsa": 15, "gradient-msa": 160}.get(method, 80)
    (score,) = json.loads(
        command(
            "fit", "shop.csv", "-o", "run", "--json", *QUICK, "--method", method, "--steps", steps, "--weight-decay", 0
        )
    )["scores"]
    assert score["value"] < score["constant_guess"] / 2


def test_errors_leave_nothing_behind(command, shop):
    Path("empty.csv").write_text("a,b\n")
    Path("bad.xlsx").write_text("not a workbook")
    Path("bad.parquet").write_text("not Parquet")
    before = sorted(Path().iterdir())
    for arguments, message in [
        (["nowhere.csv"], "does not exist"),
        (["empty.csv"], "no rows"),
        (["bad.xlsx"], "damaged"),
        (["bad.parquet"], "damaged"),
        (["shop.csv", "-t", "cost"], "no column 'cost'"),
        (["shop.csv", "-t", "branch"], "one value"),
        (["shop.csv", "-t", "note"], "classes"),
        (["shop.csv", "-t", "colour", "--task", "regression"], "not a number"),
        (["shop.csv", "--method", "adom"], "Unknown method"),
        (["shop.csv", "--network", "conv"], "needs images"),
        (["shop.csv", "--encoding", "morse"], "Unknown --encoding"),
        (["shop.csv", *QUICK, "--steps", 120, "--lr", 0], "The learning rate was 0 throughout"),
        (["shop.csv", "--device", "abacus"], "--device cpu"),
        (["shop.csv", "--method", "msa", *QUICK, "--weight-decay", 0], "diverged"),
    ]:
        assert message in command("fit", *arguments, "-o", "run", fails=True)
        assert sorted(Path().iterdir()) == before


def test_a_run_is_never_replaced_unasked(command, shop):
    command("fit", "shop.csv", "-o", "run", *QUICK)
    first = Path("run/weights.safetensors").read_bytes()
    assert "--overwrite" in command("fit", "shop.csv", "-o", "run", *QUICK, fails=True)
    assert "--overwrite" in command("fit", "shop.csv", "-o", "run", *QUICK, "--seed", 1, "--resume", fails=True)
    assert "not a run folder" in command("fit", "shop.csv", "-o", ".", "--overwrite", fails=True)
    command("fit", "shop.csv", "-o", "run", *QUICK, "--resume")
    assert Path("run/weights.safetensors").read_bytes() == first
    command("fit", "shop.csv", "-o", "run", *QUICK, "--seed", 1, "--overwrite")
    assert Path("run/weights.safetensors").read_bytes() != first
    assert sorted(path.name for path in Path().iterdir()) == ["run", "shop.csv"]


def test_a_damaged_run_folder(command, shop):
    command("fit", "shop.csv", "-o", "run", *QUICK)
    for file, damage, message in [
        ("weights.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("weights.safetensors", None, "missing"),
        ("run.json", lambda data: data[:100], "damaged"),
        ("run.json", lambda _: b"[]", "damaged"),
        ("run.json", lambda data: data.replace(b'"version": ', b'"version": 99'), "Upgrade"),
        ("run.json", None, "not a run folder"),
    ]:
        path = shutil.copytree("run", Path("copy"), dirs_exist_ok=True) / file
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        assert message in command("predict", "copy", "shop.csv", fails=True)


def test_users_text_stays_text(command, shop):
    name = "=<script>$\\x{$[/b]"
    shop.assign(**{name: np.where(shop["size"] > 5, "=1+1", "<img src=x>")}).to_csv("odd.csv", index=False)
    assert name in command("fit", "odd.csv", "-o", "run", *QUICK)
    assert set(predictions(command, "run", "odd.csv")[f"'{name}"]) == {"'=1+1", "<img src=x>"}
    command("inspect", "run")
    page = Path("run/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<img src=x" not in page


def test_inspect_finds_the_held_out_rows_again(command, shop):
    (score,) = json.loads(command("fit", "shop.csv", "-o", "runs/a", "--json", *QUICK))["scores"]
    command("inspect", "runs/a")
    assert f"RMSE {score['value']:.4g}" in Path("runs/a/report.html").read_text()
    shop[:-1].to_csv("shop.csv", index=False)
    assert "--data" in command("inspect", "runs/a", fails=True)
    assert "page.html" in command("inspect", "runs/a", "--data", "shop.csv", "-o", "page.html")


def stripes(count, seed):
    rng = np.random.default_rng(seed)
    pixels, labels = rng.integers(0, 100, (count, 8, 8), dtype=np.uint8), rng.integers(0, 2, count, dtype=np.uint8)
    pixels[labels == 0, ::2] += 150
    pixels[labels == 1, :, ::2] += 150
    return pixels, labels


def idx_files():
    arrays = zip(named.FILES, (*stripes(60, 0), *stripes(20, 1)), strict=True)
    return {name: struct.pack(f">HBB{a.ndim}I", 0, 8, a.ndim, *a.shape) + a.tobytes() for name, a in arrays}


@pytest.fixture
def idx_folder(tmp_path):
    (folder := tmp_path / "idx").mkdir()
    for name, content in idx_files().items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(content))
    return folder


@pytest.mark.parametrize("source", ["idx", "images.npz", "folders"])
def test_images(source, command, idx_folder):
    (x, y), (x_test, y_test) = stripes(60, 0), stripes(20, 1)
    np.savez("images.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        Path(f"folders/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert(["L", "RGB"][number % 2]).save(f"folders/{label}/{number:02}.PNG")
    Path("folders/0/.DS_Store").write_text("")
    assert "accuracy 100.00%" in command("fit", source, "-o", "run", "--steps", 60, "--width", 4)
    assert predictions(command, "run", source)["label"].tolist() == (
        sorted(y) if source == "folders" else y_test.tolist()
    )
    assert "Wrote" in command("inspect", "run")


def test_damaged_images(command, idx_folder):
    (file := idx_folder / f"{named.FILES[0]}.gz").write_bytes(file.read_bytes()[:200])
    assert f"{file.name} is cut short" in command("fit", "idx", "-o", "run", fails=True)
    file.write_bytes(gzip.compress(idx_files()[named.FILES[0]][:200]))
    assert "not a whole idx file" in command("fit", "idx", "-o", "run", fails=True)
    Path("folders/a").mkdir(parents=True)
    Path("folders/a/1.png").write_text("not an image")
    assert "1.png" in command("fit", "folders", "-o", "run", fails=True)


def test_a_download_is_checked(idx_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sums = [hashlib.sha256(content).hexdigest() for content in idx_files().values()]
    monkeypatch.setitem(named.SOURCES, "mnist", (f"{idx_folder.as_uri()}/", sums[::-1]))
    with pytest.raises(ValueError, match="checksum"):
        named.fetch("mnist")
    monkeypatch.setitem(named.SOURCES, "mnist", (f"{idx_folder.as_uri()}/", sums))
    assert {path.name: path.read_bytes() for path in named.fetch("mnist").iterdir()} == idx_files()


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_runs_and_judges(study, command, idx_folder):
    assert study in command("reproduce")
    printed = command("reproduce", study, "--quick", "--data", idx_folder, "-o", "out")
    findings = json.loads(Path(f"out/{study}.json").read_text())["findings"]
    assert printed.count("does not hold") == sum(not finding["holds"] for finding in findings)
    assert printed.count("Verdict") == len(findings) > 1
    assert Path(f"out/{study}.png").stat().st_size > 5000


def test_compare(command, shop):
    options = ("--steps", 40, "--trials", 3, "--seeds", 2, "--width", 8, "-o", "out", "--json")
    entries = json.loads(command("compare", "shop.csv", "-t", "grade", *options))["entries"]
    assert [entry["method"] for entry in entries] == ["fast-emsa", "adamw", "nesterov", "gradient boosting"]
    assert {(len(entry["tuning"]), len(entry["test"])) for entry in entries} == {(3, 2)}
    assert all(max(entry["test"]) < np.log(3) for entry in entries)
    assert Path("out/comparison.png").exists()
