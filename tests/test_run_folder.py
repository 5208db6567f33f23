"""A run folder under damage, a second writer and a failing machine."""

import copy
import errno
import functools
import io
import json
import operator
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from released_models import RELEASED

import pontryagin as pt
from pontryagin.cli.main import main
from pontryagin.data import named, targets
from pontryagin.data.problem import Reading, open_like
from pontryagin.errors import InputError
from pontryagin.tabular import job
from pontryagin.tabular.recipe import Recipe

TINY = Recipe(network="mlp", width=8, depth=2, activation="gelu", weight_decay=0.1, steps=20, ensemble=1)
FIT = ("fit", "table.csv", "--steps", 20, "--ensemble", 1, "--network", "mlp", "--width", 8, "--weight-decay", 0.1)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("fitted"), np.linspace(0, 10, 120)
    frame = pd.DataFrame({"size": size, "label": np.arange(120) % 12 + 1, "city": np.where(size > 5, "Łódź", "東京")})
    frame.to_csv(folder / "table.csv", index=False)
    job.fit_to_folder(folder / "table.csv", folder / "run", Reading(), TINY)
    return folder


@pytest.fixture(autouse=True)
def copied(fitted, tmp_path, monkeypatch):
    shutil.copytree(fitted, tmp_path, dirs_exist_ok=True)
    shutil.copytree(RELEASED / "table-run", tmp_path / "old")
    monkeypatch.chdir(tmp_path)


def change(file, keys, value=None):
    """Sets a value in a JSON file or, without one, removes its key."""
    record = json.loads(Path(file).read_bytes())
    holder = functools.reduce(operator.getitem, keys[:-1], record)
    holder.pop(keys[-1]) if value is None else holder.__setitem__(keys[-1], value)
    Path(file).write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("file", "keys", "value"),
    [
        ("run/run.json", ["encoding", "features", 0, "mean"], 6.0),
        ("run/run.json", ["version"], 1),
        ("run/run.json", ["sha256"], None),
        ("run/run.json", ["summary", "data"], None),
        ("run/history.json", [0, "loss"], None),
        ("old/run.json", ["summary", "data"], None),
        ("old/run.json", ["summary", "recipe", "seed"], None),
        ("old/run.json", ["encoding", "targets", 0, "scale"], None),
        ("old/run.json", ["architecture"], None),
    ],
    ids=str,
)
def test_a_changed_record_is_damaged(file, keys, value, command):
    change(file, keys, value)
    assert "damaged" in command("predict", Path(file).parent, "table.csv", "-o", "out.csv", fails=True)


def test_other_line_ends_are_no_damage(command):
    before = command("predict", "run", "table.csv")
    Path("run/run.json").write_bytes(Path("run/run.json").read_bytes().replace(b"\n", b"\r\n"))
    assert command("predict", "run", "table.csv") == before


def test_version_1_encodes_far_values_as_it_did():
    run = pt.load_run("old")
    size, rows = run.encoding.used[0], pd.read_csv(RELEASED / "table.csv")[:2].assign(size=[9999, 1e9])
    with pytest.warns(UserWarning, match="data row 2"):
        encoded = run.encoding.inputs(open_like(rows, run.encoding, run.spelling))
    np.testing.assert_allclose(encoded[:, :2], [[(9999 - size.mean) / size.scale, 0], [1e4, 0]], rtol=1e-6)


def test_a_version_1_fit_resumes_with_its_classes_in_text_order(monkeypatch):
    arguments = Path("table.csv"), Path("new"), Reading(("label",)), TINY
    with monkeypatch.context() as version_1:
        version_1.setattr(targets, "in_natural_order", sorted)
        version_1.setattr(job, "write_run", failing(KeyboardInterrupt()))
        with pytest.raises(KeyboardInterrupt):
            job.fit_to_folder(*arguments)
    change("new.unfinished/fit.json", ["version"])
    assert job.fit_to_folder(*arguments, resume=True).encoding.targets[0].classes[:3] == ["1", "10", "11"]


def failing(error):
    def fail(*_):
        raise copy.copy(error)

    return fail


@pytest.mark.parametrize("option", [(), ("--overwrite",), ("--resume",)], ids=str)
def test_a_second_fit_is_refused_and_disturbs_nothing(option, command, monkeypatch):
    def second_fit(*_):
        before = {path: path.read_bytes() for path in Path("new.unfinished").rglob("*") if path.is_file()}
        assert "Another fit" in command(*FIT, "--seed", 1, "-o", "new", *option, fails=True)
        assert before and all(path.read_bytes() == content for path, content in before.items())
        raise KeyboardInterrupt

    monkeypatch.setattr(job, "train", second_fit)
    for _ in range(2):  # The lock is free again after an interruption.
        with pytest.raises(KeyboardInterrupt):
            job.fit_to_folder(Path("table.csv"), Path("new"), Reading(), TINY, resume=True)


def test_an_output_is_replaced_only_when_asked(command):
    Path("mine.txt").write_text("mine")
    shutil.copy("table.csv", "new.csv")
    assert "--overwrite" in command("predict", "run", "new.csv", "-o", "mine.txt", fails=True)
    assert "--overwrite" in command("inspect", "run", "-o", "mine.txt", fails=True)
    assert "the data" in command("predict", "run", "new.csv", "-o", "./new.csv", "--overwrite", fails=True)
    assert Path("mine.txt").read_text() == "mine"
    assert Path("new.csv").read_bytes() == Path("table.csv").read_bytes()
    command("predict", "run", "new.csv", "-o", "mine.txt", "--overwrite")
    assert len(pd.read_csv("mine.txt")) == 120


def test_a_full_disk_names_the_file(command, monkeypatch):
    Path("out.csv").write_text("mine")
    monkeypatch.setattr(os, "fsync", failing(OSError(errno.ENOSPC, "No space left on device")))
    assert "out.csv: No space left" in command(
        "predict", "run", "table.csv", "-o", "out.csv", "--overwrite", fails=True
    )
    assert "fit.json: No space left" in command(*FIT, "-o", "new", fails=True)
    assert Path("out.csv").read_text() == "mine"


@pytest.mark.parametrize("allocate", [np.empty, torch.empty], ids=["numpy", "torch"])
def test_no_memory_is_one_line(allocate, command, monkeypatch):
    monkeypatch.setattr(job, "train", lambda *_: allocate(2**58))
    assert "table.csv: not enough memory" in command(*FIT, "-o", "new", fails=True)


def test_a_download_cut_short(tmp_path, monkeypatch):
    class CutShort(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 1000\r\n\r\nonly this")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), CutShort) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setitem(named.SOURCES, "mnist", (f"http://127.0.0.1:{server.server_port}/", ["0"] * 4))
        with pytest.raises(InputError, match=f"{named.FILES[0]}.*IncompleteRead"):
            named.fetch("mnist")
    assert not (tmp_path / "cache").exists()


def test_as_on_windows_with_two_drives_and_redirected_output(tmp_path, monkeypatch):
    def printed(*arguments):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252", write_through=True))
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, arguments)))
        return output.getvalue()

    pd.read_csv("table.csv").rename(columns={"size": "Δ"}).to_csv("table.csv", index=False)
    with monkeypatch.context() as drives:
        drives.setattr(os.path, "relpath", failing(ValueError("path is on mount 'D:', start on mount 'C:'")))
        assert rb"\u0394" in printed(*FIT, "-o", "new")
    assert pt.load_run("new").data_paths(Path("new"))[0] == (tmp_path / "table.csv").resolve()
    assert set(printed("predict", "new", "table.csv").decode().split()[1:]) <= {"Łódź", "東京"}
